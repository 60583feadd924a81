"""`sagpt generate` continues prompts with a trained model."""

from __future__ import annotations

import argparse
import random
import sys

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
    add("--prompt", action="append", required=True, metavar="TEXT", help="may be repeated")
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
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    for number, text in enumerate(args.prompt, 1):
        _check_unicode(text, number)
    if args.max_new_tokens < 0:
        raise UsageError(f"--max-new-tokens must be 0 or more, not {args.max_new_tokens}")
    report(lambda: _generate(args), _describe, args.json)


def _check_unicode(prompt: str, number: int) -> None:
    """Refuse the surrogates that Python makes of a command line's undecodable bytes."""
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"--prompt {number} is not UTF-8 at character {error.start + 1}: convert it, for "
            "example with `iconv -f cp1252 -t utf-8`, or cut it between characters"
        ) from None


def _generate(args: argparse.Namespace) -> Figures:
    from megatron_ext.inference import generate
    from megatron_ext.models import load_tokenizer
    from megatron_ext.tokenizers.chat import ChatTemplate
    from megatron_ext.tokenizers.special import decode_with, encode_with

    tokenizer, model = load_tokenizer(args.folder), load(args)
    special = model.objective.special_ids
    if is_chat := (model.objective.chat if args.chat is None else args.chat):
        template = ChatTemplate(tokenizer)
        prompts = [template.prompt([{"role": "user", "content": text}]) for text in args.prompt]
    else:
        prompts = [encode_with(tokenizer.encode, special, text) for text in args.prompt]
    continuations = generate(
        model,
        prompts,
        max_new_tokens=args.max_new_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=random.getrandbits(63) if args.seed is None else args.seed,
        vocab_size=tokenizer.vocab_size,
    )
    samples = []
    for text, prompt, new in zip(args.prompt, prompts, continuations, strict=True):
        framed = model.objective.prompt(prompt)
        if len(new) < args.max_new_tokens and len(framed + new) > model.max_sequence_length:
            print(
                f"sagpt: stopped after {len(new)} tokens: the model's context of "
                f"{model.max_sequence_length} is full",
                file=sys.stderr,
            )
        # The prompt and the continuation are decoded together, since a tokenizer may drop the space
        # before its first token.
        prompt = [] if framed[-1:] == [model.end_token_id] else prompt  # then a new text begins
        whole, before = (decode_with(tokenizer, special, ids) for ids in (prompt + new, prompt))
        continuation = whole[len(before) :]
        samples.append({"prompt": text, "continuation": continuation, "token_ids": new})
    # A model with a chat template or special tokens answers the prompt, and does not carry it on.
    return {"samples": samples} | ({"answers": True} if is_chat or special else {})


def _describe(figures: Figures) -> str:
    between = "\n" if figures.get("answers") else ""
    return "\n\n".join(s["prompt"] + between + s["continuation"] for s in figures["samples"])
