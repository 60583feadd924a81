"""`sagpt generate` continues prompts with a trained model."""

from __future__ import annotations

import argparse
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from megatron_ext.cli.loading import add_model_flags, load
from megatron_ext.cli.output import Figures, add_json_flag, report
from megatron_ext.util.errors import UsageError


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "generate",
        help="continue a prompt with a trained model",
        description="Continue prompts under the mask that the model was trained with. "
        "Greedy, unless --temperature, --top-k or --top-p is given.",
    )
    add_model_flags(parser)
    add = parser.add_argument
    asked = parser.add_mutually_exclusive_group(required=True).add_argument
    asked("--prompt", action="append", metavar="TEXT", help="may be repeated")
    asked("--input", metavar="FILE", help="records with a prompt or messages, or a prompt a line")
    add("--output", type=Path, metavar="FILE", help="gets the records, each with its completion")
    add("--prompt-key", metavar="KEY", help="the key or column of --input that holds the prompt")
    add("--batch-size", type=int, default=16, metavar="N", help="for --input (default: 16)")
    add("--max-new-tokens", type=int, default=64, metavar="N", help="default: 64")
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--seed", type=int, help="repeat a sample")
    add(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="make the prompt a user's message in the chat template (default: if trained on chats)",
    )
    add(
        "--drafts",
        action=argparse.BooleanOptionalAction,
        help="write several tokens a pass with the model's drafter (default: where that is faster)",
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    if args.max_new_tokens < 0:
        raise UsageError(f"--max-new-tokens must be 0 or more, not {args.max_new_tokens}")
    if (args.input is None) != (args.output is None) or (args.prompt_key and not args.input):
        raise UsageError("--input and --output go together, and --prompt-key needs them")
    if args.input is not None:
        report(lambda: _answer_file(args), _describe_file, args.json)
        return
    for number, text in enumerate(args.prompt, 1):
        _check_unicode(text, number)
    is_first = os.environ.get("RANK", "0") == "0"
    if sys.stdout.isatty() and len(args.prompt) == 1 and is_first and not args.json:
        _generate(args, sys.stdout)
    else:
        report(lambda: _generate(args, None), _describe, args.json)


def _check_unicode(prompt: str, number: int) -> None:
    """Refuse the surrogates that Python makes of a command line's undecodable bytes."""
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"--prompt {number} is not UTF-8 at character {error.start + 1}: convert it, for "
            "example with `iconv -f cp1252 -t utf-8`, or cut it between characters"
        ) from None


def _answer_file(args: argparse.Namespace) -> Figures:
    from megatron_ext.checkpoint.manifest import open_checkpoint
    from megatron_ext.inference.generation import continue_prompts
    from megatron_ext.inference.prompt_files import PromptFile
    from megatron_ext.inference.prompting import Prompting
    from megatron_ext.inference.sampling import Sampler
    from megatron_ext.models import load_tokenizer

    if args.batch_size < 1:
        raise UsageError(f"--batch-size must be at least 1, not {args.batch_size}")
    sampling = (args.temperature, args.top_k, args.top_p)
    Sampler(*sampling)  # it refuses wrong values
    file, tokenizer = (
        PromptFile(args.input, args.prompt_key, args.output),
        load_tokenizer(args.folder),
    )
    manifest, model = open_checkpoint(args.folder)[1], load(args)

    def write(prompts: list[list[int]], seed: int) -> list[Any]:
        sampler = Sampler(*sampling, seed, tokenizer.vocab_size)
        return continue_prompts(model, prompts, args.max_new_tokens, sampler, drafts=args.drafts)

    names = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "chat", "prompt_key")
    # The index's checksum covers those of all weights.
    settings = {"model": [manifest.step, manifest.checksums]}
    settings |= {name: getattr(args, name) for name in names}
    return file.answer(Prompting(model, tokenizer, args.chat), write, settings, args.batch_size)


def _describe_file(figures: Figures) -> str:
    text = "{output} has {records:,} records".format(**figures)
    text += ", of which {kept:,} were there already".format(**figures) * bool(figures["kept"])
    return text + '; {errors:,} have an "error"'.format(**figures) * bool(figures["errors"])


def _generate(args: argparse.Namespace, terminal: TextIO | None) -> Figures:
    from megatron_ext.inference.generation import continue_prompts, tokens_per_pass
    from megatron_ext.inference.prompting import Prompting
    from megatron_ext.inference.sampling import Sampler
    from megatron_ext.models import load_tokenizer

    tokenizer, model = load_tokenizer(args.folder), load(args)
    prompting = Prompting(model, tokenizer, args.chat)
    prompts = list(map(prompting.encode, args.prompt))
    seed = random.getrandbits(63) if args.seed is None else args.seed
    sampler = Sampler(args.temperature, args.top_k, args.top_p, seed, tokenizer.vocab_size)
    heading = args.prompt[0] + ("\n" if prompting.answers else "")
    stream = _Stream(terminal, lambda new: heading + prompting.decode(prompts[0], new))
    # Compiling would take longer than one answer does.
    how = {"until": stream.show if terminal else None, "drafts": args.drafts, "compiles": False}
    rows = continue_prompts(model, prompts, args.max_new_tokens, sampler, **how)
    if terminal:
        stream.finish(rows[0].continuation)
    samples = []
    for text, prompt, row in zip(args.prompt, prompts, rows, strict=True):
        new = row.continuation
        if len(new) < args.max_new_tokens and len(row.tokens) > model.max_sequence_length:
            _note(
                f"stopped after {len(new)} tokens: the model's context of "
                f"{model.max_sequence_length} is full"
            )
        elif args.max_new_tokens and not new and not args.json:
            _note("the model wrote its end token at once")
        continuation = prompting.decode(prompt, new)
        samples.append({"prompt": text, "continuation": continuation, "token_ids": new})
    figures: Figures = {"samples": samples, "tokens_per_pass": tokens_per_pass(rows)}
    if model.shape.draft_tokens and figures["tokens_per_pass"] > 1 and not args.json:
        _note(f"{figures['tokens_per_pass']:.2f} tokens a pass")
    return figures | ({"answers": True} if prompting.answers else {})


class _Stream:
    """Writes one prompt's text to a terminal as it grows."""

    def __init__(self, terminal: TextIO | None, spell: Callable[[list[int]], str]) -> None:
        self._terminal, self._spell, self._shown = terminal, spell, ""

    def show(self, continuation: list[int]) -> bool:
        """Write what is new, except for a character whose bytes are incomplete. Never stops."""
        text = self._spell(continuation).rstrip("\N{REPLACEMENT CHARACTER}")
        if text.startswith(self._shown):
            print(text[len(self._shown) :], end="", file=self._terminal, flush=True)
            self._shown = text
        return False

    def finish(self, continuation: list[int]) -> None:
        """Write the rest, or all anew if a later token has changed the spelling of earlier ones."""
        text = self._spell(continuation)
        rest = text[len(self._shown) :] if text.startswith(self._shown) else f"\n\n{text}"
        print(rest, file=self._terminal, flush=True)


def _note(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"sagpt: {text}", file=sys.stderr)


def _describe(figures: Figures) -> str:
    between = "\n" if figures.get("answers") else ""
    return "\n\n".join(s["prompt"] + between + s["continuation"] for s in figures["samples"])
