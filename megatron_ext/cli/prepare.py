"""`sagpt prepare` turns text into a corpus."""

from __future__ import annotations

import argparse
import dataclasses
import shlex
import sys
import time
from pathlib import Path

from megatron_ext.cli.output import Figures, add_json_flag, report, table

_VOCAB_SIZE = 32_000


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "prepare",
        help="turn text into a corpus to train on",
        description="Tokenize text, JSON Lines (plain, gzip or zstd), Parquet and Arrow into "
        "Megatron's DIR/corpus.bin and DIR/corpus.idx, with the tokenizer beside them.",
    )
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, folder or pattern")
    parser.add_argument(
        "--output", "-o", type=Path, required=True, metavar="DIR", help="the corpus folder"
    )
    tokenizer = parser.add_mutually_exclusive_group()
    tokenizer.add_argument(
        "--vocab-size",
        type=int,
        metavar="N",
        help=f"train a tokenizer of at most N entries (default: {_VOCAB_SIZE})",
    )
    tokenizer.add_argument(
        "--tokenizer",
        type=Path,
        metavar="T",
        help="a SentencePiece .model file, a corpus or model folder, or a Hugging Face name",
    )
    parser.add_argument(
        "--sample-size",
        type=int,
        default=10_000_000,
        metavar="N",
        help="characters to train a new tokenizer on (default: %(default)s)",
    )
    parser.add_argument(
        "--split",
        choices=("file", "paragraph", "line"),
        default="file",
        help="what one document of a text file is (default: %(default)s)",
    )
    parser.add_argument(
        "--json-key",
        default="text",
        metavar="KEY",
        help="the key or column that holds the text (default: %(default)s)",
    )
    pairs = parser.add_argument_group("prompts and answers")
    pairs.add_argument("--prompt-key", metavar="KEY", help="the key or column of the prompt")
    pairs.add_argument("--answer-key", metavar="KEY", help="that of the answer")
    pairs.add_argument(
        "--messages-key",
        metavar="KEY",
        help="that of a chat's messages (default: messages, where the input has no text key)",
    )
    parser.add_argument("--workers", type=int, metavar="N", help="threads (default: all cores)")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    report(lambda: _prepare(args), _describe, args.json)


def _prepare(args: argparse.Namespace) -> Figures:
    from megatron_ext.checkpoint.folders import latest_checkpoint
    from megatron_ext.data.pair_files import choose_format
    from megatron_ext.data.prepare import prepare
    from megatron_ext.tokenizers import read_tokenizer

    start = time.perf_counter()
    vocab_size = _VOCAB_SIZE if args.vocab_size is None else args.vocab_size
    keys = (args.prompt_key, args.answer_key, args.messages_key)
    pairs = choose_format(args.inputs, *keys, args.json_key, args.split)
    tokenizer = None
    if path := args.tokenizer:
        # A run keeps its tokenizer in its checkpoints.
        tokenizer = read_tokenizer(latest_checkpoint(path / "checkpoints") or path)
    result = prepare(
        args.inputs,
        args.output,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        sample_size=args.sample_size,
        split=args.split,
        json_key=args.json_key,
        pairs=pairs,
        workers=args.workers,
        progress=True,
    )
    corpus, ignored = result.corpus, result.ignored_files
    if ignored:
        _note(f"left out {len(ignored):,} file(s) of unknown extension, such as {ignored[0]}")
    if not args.tokenizer and corpus.vocab_size < vocab_size:
        _note(f"the text fills only {corpus.vocab_size:,} of {vocab_size:,} vocabulary entries")
    return dataclasses.asdict(corpus) | {
        "folder": str(corpus.folder),
        "prefix": corpus.prefix,
        "files": len(result.files),
        "ignored_files": len(ignored),
        "empty_documents": result.empty_documents,
        "seconds": time.perf_counter() - start,
    }


def _note(message: str) -> None:
    print(f"sagpt: note: {message}", file=sys.stderr)


def _describe(figures: Figures) -> str:
    labels = {
        "files": "Files",
        "documents": "Documents" if figures["kind"] == "text" else "Pairs",
        "empty_documents": "Empty, skipped",
        "tokens": "Tokens",
        "vocab_size": "Vocabulary",
        "eod_id": "End-of-document id",
    }
    return (
        f"Wrote {figures['folder']} in {figures['seconds']:.1f} s\n\n"
        + table([[label, f"{figures[key]:,}"] for key, label in labels.items()])
        + "\n\nTrain on it: torchrun -m megatron_ext.pretrain --corpus "
        + shlex.quote(figures["folder"])
    )
