"""`sagpt demo`: prepare the built-in corpus, train on it, and print a sample."""

from __future__ import annotations

import argparse
from pathlib import Path

PROMPT = "Return a new list containing"
# So narrow a model learns far sooner from weights larger than Megatron's default.
TUNING = ("--init-method-std", "0.06", "--lr", "3e-3", "--attention-kernel", "softmax")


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

    from megatron_ext.data.inspect import unigram_entropy
    from megatron_ext.inference import generate
    from megatron_ext.models import load_model, load_tokenizer

    curve = " > ".join(f"{line['valid_loss']:.2f}" for line in records if "valid_loss" in line)
    entropy = unigram_entropy(str(args.run_dir / "corpus" / "corpus"))
    print(f"\nValidation loss: {curve}")
    print(f"The corpus's unigram entropy, the best loss without context: {entropy:.2f}")
    tokenizer, model = load_tokenizer(args.run_dir), load_model(args.run_dir)
    prompt = tokenizer.encode(PROMPT)
    (sample,) = generate(model, [prompt], max_new_tokens=48, temperature=0.7, top_k=20, seed=0)
    print(f"\nSample: {tokenizer.decode(prompt + sample)}")
    return 0
