"""`sagpt demo` prepares the built-in corpus, trains on it, samples, and adds a drafter."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

PROMPT = "Return a new list containing"
PASSAGE, PREFIX = 96, 32  # tokens
# So narrow a model learns far sooner from weights larger than Megatron's default.
TUNING = ("--init-method-std", "0.06", "--lr", "3e-3", "--attention-kernel", "softmax")
DRAFTER = """--draft-tokens 2 --draft-adapter-rank 8 --draft-anchors 32 --global-batch-size 8
    --lr 1e-2 --eval-iters 0"""


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("demo", help="prepare, train and sample on the built-in corpus")
    parser.add_argument(
        "--run-dir", type=Path, default=Path("runs/demo"), metavar="DIR", help="default: runs/demo"
    )
    parser.add_argument("--train-iters", default="300", metavar="N", help="default: 300")


def run(args: argparse.Namespace) -> int:
    print("Preparing Python's own documentation as a corpus, then training on it.", flush=True)
    from megatron_ext import pretrain
    from megatron_ext.util import metrics

    flags = ["--run-dir", str(args.run_dir), "--train-iters", args.train_iters]
    if status := pretrain.main([*flags, *TUNING]):
        return status
    records = metrics.read_metrics(args.run_dir / metrics.FILE)
    if records[-1]["step"] < int(args.train_iters):
        return 130

    passages = _show(args.run_dir, [line["valid_loss"] for line in records if "valid_loss" in line])
    return _add_drafter(args.run_dir, int(args.train_iters), [ids[:PREFIX] for ids in passages])


def _show(run_dir: Path, losses: list[float]) -> list[list[int]]:
    """Show what the model has learned, and return the held-out passages."""
    import torch

    from megatron_ext.data.inspect import unigram_entropy
    from megatron_ext.data.reader import CheckedDataset
    from megatron_ext.inference import generate, guesses
    from megatron_ext.models import load_model, load_tokenizer

    corpus = str(run_dir / "corpus" / "corpus")
    entropy, documents = unigram_entropy(corpus), CheckedDataset(corpus)
    print(f"\nValidation loss: {' > '.join(f'{loss:.2f}' for loss in losses)}")
    print(f"The corpus's unigram entropy, the best loss without context: {entropy:.2f}")

    tokenizer, model = load_tokenizer(run_dir), load_model(run_dir)
    held_out = (documents[n].tolist() for n in range(int(0.99 * len(documents)), len(documents)))
    passages = [ids[:PASSAGE] for ids in held_out if len(ids) > PASSAGE]
    right = guesses.right_guesses(model, torch.tensor(passages), PREFIX)
    best, share = int(right.sum(1).argmax()), right.float().mean()
    print(f"\nIn {len(passages)} held-out passages it guesses {share:.0%} of the tokens.")
    print("Its best one, with | after the prefix and «marks» where its first choice was right:\n")
    rest = guesses.marked(tokenizer, passages[best], right[best].tolist())
    print(f"{tokenizer.decode(passages[best][:PREFIX])}|{rest}")

    prompt = tokenizer.encode(PROMPT)
    (sample,) = generate(model, [prompt], max_new_tokens=16, temperature=0.7, top_k=20, seed=0)
    print(f"\nSample: {tokenizer.decode(prompt + sample)}")
    return passages


def _add_drafter(run_dir: Path, steps: int, prompts: list[list[int]]) -> int:
    """Teach the frozen model to draft, in a process of its own since each can train only once."""
    from megatron_ext.inference import generate
    from megatron_ext.inference.generation import continue_prompts, tokens_per_pass
    from megatron_ext.inference.sampling import Sampler
    from megatron_ext.models import load_model

    print("\nNow the model is frozen, and adapters learn to guess two tokens ahead.", flush=True)
    folder = run_dir / f"drafter-{steps}"
    flags = [*DRAFTER.split(), f"--train-iters={max(2, steps // 2)}", f"--run-dir={folder}"]
    flags += [f"--pretrained-checkpoint={run_dir}", f"--corpus={run_dir / 'corpus'}"]
    command = [sys.executable, "-m", "megatron_ext.pretrain", *flags]
    if status := subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        return status
    models = (load_model(run_dir), load_model(folder))
    before, after = (generate(model, prompts, max_new_tokens=32, drafts=True) for model in models)
    same = sum(old == new for old, new in zip(before, after, strict=True))
    rows = continue_prompts(models[1], prompts, 32, Sampler(temperature=0.7, seed=0), drafts=True)
    print(f"The model checks each guess: {same} of {len(prompts)} greedy texts are as before.")
    print(f"Sampling, it now writes {tokens_per_pass(rows):.2f} tokens a pass in place of one.")
    return 0
