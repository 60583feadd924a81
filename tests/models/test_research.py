"""What a training loop of one's own needs: saving, copying, and finite logits."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from launching import Job, train

from megatron_ext import cli
from megatron_ext.masks import build_batch
from megatron_ext.models import build_model, load_model, load_tokenizer, save_model
from megatron_ext.objectives.prefix import PrefixLM
from megatron_ext.util.errors import UsageError

SIZES = dict(num_layers=2, hidden_size=32, num_attention_heads=4, vocab_size=300, seq_length=32)
MODERN = dict(swiglu=True, normalization="RMSNorm", position_embedding_type="rope")


def small(**options):
    return build_model("tiny", device="cpu", seed=3, **SIZES | options)


def logits(model, **options):
    tokens = torch.randint(300, (2, 17), generator=torch.Generator().manual_seed(0))
    batch = build_batch(tokens, [1, 8])
    return model(batch.tokens, batch.position_ids, batch.spans, **options)


@pytest.mark.slow
def test_a_saved_model_is_taken_everywhere(tmp_path, corpus):
    model, saved = small(), tmp_path / "saved"
    model.objective = PrefixLM(block_size=2)
    save_model(torch.nn.ModuleDict({"module": model}), saved, tokenizer=corpus)
    loaded = load_model(saved, device="cpu")
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.objective == model.objective
    assert loaded.end_token_id == load_tokenizer(saved).eod_id == load_tokenizer(corpus).eod_id
    assert cli.main(["generate", str(saved), "--prompt", "the cat", "--max-new-tokens", "2"]) == 0
    assert cli.main(["export", str(saved), "--output", str(tmp_path / "exported")]) == 0
    flags = f"--pretrained-checkpoint {saved} --train-iters 1 --global-batch-size 2 --lr 0"
    train(tmp_path / "run", flags, corpus=corpus, base="--eval-iters 0")
    assert torch.equal(logits(load_model(tmp_path / "run", device="cpu")), logits(model))


def test_what_would_not_load_as_it_is_is_refused(tmp_path, corpus):
    adapted = small()
    adapted.decoder.extra = torch.nn.Linear(2, 2)
    for model, tokenizer, words in (
        (adapted, None, "decoder.extra.bias was added"),
        (small(softmax_scale=0.5), None, "softmax_scale=0.5"),
        (small(activation_func=F.relu), None, "activation_func"),
        (small(vocab_size=100), corpus, "the model only 100"),
        (torch.nn.Linear(2, 2), None, "from build_model"),
    ):
        with pytest.raises(UsageError, match=words):
            save_model(model, tmp_path / "saved", tokenizer=tokenizer)
    assert not list(tmp_path.iterdir())


def save_a_copy_in_parts(folder):
    model = small(tensor_model_parallel_size=2, pipeline_model_parallel_size=2, **MODERN)
    save_model(copy.deepcopy(model), folder)
    assert (folder / "sagpt.json").exists(), f"rank {dist.get_rank()} returned early"
    with pytest.raises(UsageError, match="save to a new folder"):
        save_model(model, folder)


def test_saving_under_tensor_and_pipeline_parallelism(tmp_path):
    Job(save_a_copy_in_parts, tmp_path / "saved", ranks=4).wait().check()
    loaded = load_model(tmp_path / "saved", device="cpu")
    assert torch.equal(logits(loaded), logits(small(**MODERN)))
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def distil(**layout):
    """One step towards a frozen copy, which must stay as it was."""
    student = small(**MODERN, **layout)
    teacher = copy.deepcopy(student).requires_grad_(False)
    marks = [[vars(each) for each in model.parameters()] for model in (student, teacher)]
    assert marks[0] == marks[1]
    padded, real = logits(student), logits(student, unpadded=True)
    assert torch.equal(real, padded[..., :300]) and torch.isneginf(padded[..., 300:]).all()
    targets = torch.zeros(2, 16, dtype=torch.long)
    assert F.cross_entropy(padded.mT, targets, label_smoothing=0.1).isinf()
    wanted = logits(teacher, unpadded=True)
    loss = F.cross_entropy(real.mT, targets, label_smoothing=0.1)
    loss += F.kl_div(real.log_softmax(-1), wanted.softmax(-1), reduction="batchmean")
    loss.backward()
    torch.optim.SGD(student.parameters(), lr=0.1).step()
    after = logits(student, unpadded=True)
    assert after.isfinite().all() and not torch.equal(after, real)
    assert torch.equal(logits(teacher, unpadded=True), real)


def distil_in_halves():
    distil(tensor_model_parallel_size=2)
    own = logits(small(parallel_output=True), unpadded=True)
    assert own.isfinite().all() and own.shape[-1] == (256, 44)[dist.get_rank()]


def test_a_copy_teaches_through_unpadded_logits():
    distil()
    Job(distil_in_halves, ranks=2).wait().check()
