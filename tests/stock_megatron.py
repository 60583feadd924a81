"""Stock Megatron's own model, `save_checkpoint` and `load_checkpoint`, under its own flags."""

import argparse
import os

import torch

COMMON = """--micro-batch-size 1 --seq-length 16 --tokenizer-type NullTokenizer --vocab-size 300
    --transformer-impl local --distributed-backend gloo --no-masked-softmax-fusion
    --no-gradient-accumulation-fusion --no-persist-layer-norm --no-rope-fusion
    --no-bias-swiglu-fusion --no-bias-dropout-fusion --use-cpu-initialization --train-iters 1
    --lr 0.1 --eval-iters 0 --eval-interval 1 --save-interval 1 --mock-data --no-one-logger"""
TOKENS = torch.randint(300, (2, 16), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.arange(16).expand(2, -1)


def build(flags):
    """This rank's part of the `GPTModel` that Megatron makes of `flags`, with its globals set."""
    import torch.distributed as dist
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer
    from megatron.training import argument_utils, arguments, global_vars
    from megatron.training.models.gpt import GPTModelBuilder
    from megatron.training.state import TrainState

    from megatron_ext import patches

    patches.apply("cpu_training", "final_norm", "cpu_device")
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    torch.compiler.set_stance("force_eager")  # its fusions, without the wait for a compiler
    dist.init_process_group("gloo")
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    args = parser.parse_args([*COMMON.split(), *flags.split()])
    args.rank, args.world_size = dist.get_rank(), dist.get_world_size()
    arguments.validate_args(args)
    global_vars.set_args(args)
    layout = (args.tensor_model_parallel_size, args.pipeline_model_parallel_size)
    args.padded_vocab_size = 384 if layout[0] == 1 else 512
    model = argument_utils.gpt_config_from_args(args)
    data = argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
    global_vars.set_run_config(config)
    global_vars._GLOBAL_TRAIN_STATE = TrainState()
    global_vars._GLOBAL_TOKENIZER = build_tokenizer(args)
    parallel_state.initialize_model_parallel(*layout)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    return (
        GPTModelBuilder(model)
        .build_model(
            ProcessGroupCollection.use_mpu_process_groups(),
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
        )
        .eval()
    )


@torch.no_grad()
def write_logits(model, path):
    """Run the stages in turn, causally."""
    import torch.distributed as dist

    group, hidden = model.pg_collection.pp, torch.empty(16, 2, model.config.hidden_size)
    if not model.pre_process:
        dist.recv(hidden, group=group, group_src=group.rank() - 1)
        model.set_input_tensor(hidden)
    hidden_keys = torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1)
    output = model(TOKENS, POSITIONS, hidden_keys, runtime_gather_output=True)
    if not model.post_process:
        dist.send(output.contiguous(), group=group, group_dst=group.rank() + 1)
    elif model.pg_collection.tp.rank() == 0:
        torch.save(output[..., :300].clone(), path)


def save(flags, folder):
    """Save random weights to `folder/save`, and their logits to `folder/logits.pt`."""
    model = build(f"{flags} --save {folder}/save --init-method-std 0.2")
    from megatron.training.checkpointing import save_checkpoint

    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:  # Megatron's ones and zeros would hide a mix-up
            seed = len(name) + 100 * model.pg_collection.pp.rank()
            parameter.data.normal_(0.5, 0.3, generator=torch.Generator().manual_seed(seed))
    save_checkpoint(7, [model], None, None, 0)
    write_logits(model, folder / "logits.pt")


def load(flags, folder, logits):
    """Load as `--pretrained-checkpoint` does, with every key required and none left over."""
    model = build(f"{flags} --pretrained-checkpoint {folder} --dist-ckpt-strictness raise_all")
    from megatron.training.checkpointing import load_checkpoint

    load_checkpoint([model], None, None)
    write_logits(model, logits)
