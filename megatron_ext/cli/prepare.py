"""`sagpt prepare` turns text into a corpus."""

from __future__ import annotations

import argparse
import dataclasses
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from megatron_ext.cli.output import Figures, add_json_flag, paragraphs, printable, report, table

_VOCAB_SIZE = 32_000
_NOTED_MULTIPLE = 1.2
_SHOWN_CHARACTERS = 1200  # of a prompt, and of an answer


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "prepare",
        help="turn text into a corpus to train on",
        description="Tokenize text, JSON, CSV (also compressed), Parquet and Arrow into "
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
    parser.add_argument(
        "--no-start-token",
        action="store_true",
        help="leave out the token that the tokenizer puts before a text",
    )
    pairs = parser.add_argument_group(
        "prompts and answers",
        "The files of OpenAI, ShareGPT, Alpaca and TRL need none of these.",
    )
    pairs.add_argument("--prompt-key", metavar="KEY", help="the key or column of the prompt")
    pairs.add_argument("--answer-key", metavar="KEY", help="that of the answer")
    pairs.add_argument("--messages-key", metavar="KEY", help="that of a chat's messages")
    parser.add_argument("--workers", type=int, metavar="N", help="threads (default: all cores)")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    report(lambda: _prepare(args), lambda figures: _describe(figures, args.tokenizer), args.json)


def _prepare(args: argparse.Namespace) -> Figures:
    from more_itertools import map_reduce

    from megatron_ext.checkpoint.folders import latest_checkpoint
    from megatron_ext.data.data_sets import split_of
    from megatron_ext.data.inputs import find_files
    from megatron_ext.data.pair_files import NO_ANSWER, PairRecords, choose_format
    from megatron_ext.data.prepare import prepare
    from megatron_ext.tokenizers import read_tokenizer

    start = time.perf_counter()
    vocab_size = _VOCAB_SIZE if args.vocab_size is None else args.vocab_size
    first_file, tokenizer = find_files(args.inputs)[0][0], None
    if path := args.tokenizer:
        # A run keeps its tokenizer in its checkpoints.
        tokenizer = read_tokenizer(latest_checkpoint(path / "checkpoints") or path)
    keys = (args.prompt_key, args.answer_key, args.messages_key)
    has_template = bool(tokenizer and tokenizer.settings.get("chat_template"))
    pairs = choose_format(first_file, *keys, args.json_key, args.split, has_template)
    result = prepare(
        args.inputs,
        args.output,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        sample_size=args.sample_size,
        split=args.split,
        json_key=args.json_key,
        start_token=not args.no_start_token,
        pairs=pairs,
        workers=args.workers,
        progress=True,
    )
    corpus, ignored = result.corpus, result.ignored_files
    for what, files in map_reduce(ignored, ignored.get).items():
        _note(f"left out {len(files):,} file(s) {what}, such as {files[0]}")
    common = os.path.commonpath(map(os.path.abspath, result.files))
    splits = {split_of(Path(os.path.relpath(file, common))): file for file in result.files}
    if "train" in splits and (held_out := splits.get("test") or splits.get("validation")):
        _note(f"the corpus has several splits, since {held_out} was named too")
    if not args.tokenizer and corpus.vocab_size < vocab_size:
        _note(f"the text fills only {corpus.vocab_size:,} of {vocab_size:,} vocabulary entries")
    if has_template and isinstance(pairs, PairRecords):
        _note('plain pairs do not use the chat template: write them as "messages" if they should')
    figures = _remarks(pairs.remarks) if pairs else _keys_beside_text(first_file, args.json_key)
    unanswered = pairs.remarks.notes.get(NO_ANSWER, (0,))[0] if pairs else 0
    if pairs:
        figures["example"] = _first_pair(corpus)
    if pairs and pairs.remarks.chat_tokens:
        figures["token_multiple"] = multiple = corpus.tokens / pairs.remarks.chat_tokens
        if multiple >= _NOTED_MULTIPLE:
            _note(
                f"each answer is a pair with all turns before it, so the corpus has {multiple:.1f} "
                'times the tokens of its chats: "weight": 0 on an answer saves its pair'
            )
    return dataclasses.asdict(corpus) | {
        **figures,
        "folder": str(corpus.folder),
        "prefix": corpus.prefix,
        "files": len(result.files),
        "ignored_files": len(ignored),
        "empty_documents": result.empty_documents + unanswered,
        "seconds": time.perf_counter() - start,
    }


def _remarks(remarks: Any) -> Figures:
    """Say what the records held that the corpus does not, and return that as figures."""
    if keys := list(remarks.unread_keys):
        _note(f"these keys are not read: {', '.join(keys)}")
    notes = [{"note": text, "count": n, "first": at} for text, (n, at) in remarks.notes.items()]
    for each in notes:
        _note("{note} (count: {count:,}; the first is {first})".format(**each))
    return {"unread_keys": keys, "notes": notes}


def _keys_beside_text(file: Path, json_key: str) -> Figures:
    """List the first record's other keys, and say so if they would also make a pair or a chat."""
    from megatron_ext.data.pair_files import SHAPES, first_record

    first = first_record(file, [json_key])
    has_text = first and json_key in first.values
    keys = [key for key in first.values if key != json_key] if first and has_text else []
    if shape := next(filter(set(keys).issuperset, SHAPES), ()):
        flags = ("--prompt-key", "--answer-key") if len(shape) == 2 else ("--messages-key",)
        fix = " ".join(f"{flag} {key}" for flag, key in zip(flags, shape, strict=True))
        _note(f'"{json_key}" is read as running text: to learn only the answers, give {fix}')
    return {"unread_keys": keys, "notes": []}


def _first_pair(corpus: Any) -> dict[str, str]:
    """Read the first pair back from the corpus, with its special tokens spelt out."""
    import numpy as np

    from megatron_ext.data.corpus import PROMPTS_FILE
    from megatron_ext.data.indexed import first_document
    from megatron_ext.tokenizers import read_tokenizer
    from megatron_ext.tokenizers.special import decode_with

    tokenizer = read_tokenizer(corpus.folder)
    ids, (cut,) = first_document(corpus), np.fromfile(corpus.folder / PROMPTS_FILE, "<i4", 1)
    special = tokenizer.special_ids()
    whole, prompt = (decode_with(tokenizer, special, part) for part in (ids, ids[:cut]))
    return {"prompt": prompt, "answer": whole[len(prompt) :]}


def _shown(text: str) -> str:
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[: _SHOWN_CHARACTERS // 2]} [...] {text[-_SHOWN_CHARACTERS // 2 :]}"
    return "\n".join(map(printable, text.split("\n")))


def _note(message: str) -> None:
    print(f"sagpt: note: {printable(message)}", file=sys.stderr)


def _describe(figures: Figures, tokenizer: Path | None) -> str:
    from megatron_ext.checkpoint.folders import MANIFEST

    command = ["torchrun", "-m", "megatron_ext.pretrain", "--corpus", figures["folder"]]
    if tokenizer and (tokenizer / MANIFEST).exists():
        command += ["--pretrained-checkpoint", str(tokenizer)]
    labels = {
        "files": "Files",
        "documents": "Documents" if figures["kind"] == "text" else "Pairs",
        "empty_documents": "Empty, skipped",
        "tokens": "Tokens",
        "vocab_size": "Vocabulary",
        "eod_id": "End-of-document id",
    }
    shown = ""
    if example := figures.get("example"):
        shown = "The first pair, with «marks» around the part that is learned:\n\n"
        shown += f"{_shown(example['prompt'])}«{_shown(example['answer'])}»"
    elif keys := figures["unread_keys"]:
        shown = printable(f"These keys of the first record are not read: {', '.join(keys)}")
    return paragraphs(
        f"Wrote {figures['folder']} in {figures['seconds']:.1f} s",
        table([[label, f"{figures[key]:,}"] for key, label in labels.items()]),
        shown,
        f"Train on it: {shlex.join(command)}",
    )
