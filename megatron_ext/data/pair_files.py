"""This module makes a corpus of pairs from records of a prompt and an answer, or of a chat."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron_ext.data.corpus import Corpus
from megatron_ext.data.documents import read_records
from megatron_ext.data.indexed import Block, token_dtype
from megatron_ext.data.inputs import find_files
from megatron_ext.data.lines import DOCUMENT_LIMIT, check_unicode
from megatron_ext.data.tables import Advance
from megatron_ext.data.writer import encode_on_threads, write_blocks
from megatron_ext.tokenizers import Tokenizer
from megatron_ext.tokenizers.chat import ChatTemplate, Messages
from megatron_ext.util.errors import UsageError


@dataclass(frozen=True)
class PairRecords:
    """This format reads records that each hold a prompt and an answer."""

    prompt_key: str
    answer_key: str

    def read(self, file: Path, advance: Advance) -> Iterator[tuple[str, ...] | None]:
        keys = [(self.prompt_key, "--prompt-key"), (self.answer_key, "--answer-key")]
        for place, pair in read_records(file, keys, advance):
            for (key, _), text in zip(keys, pair, strict=True):
                if not isinstance(text, str):
                    raise UsageError(
                        f'{place}: "{key}" must be a string, not {text!r:.40}: repair or remove '
                        "the record, or read chats with --messages-key"
                    )
                _check_text(text, place)
            yield pair if any(map(str.strip, pair)) else None

    def texts(self, items: Iterable[tuple[str, str]]) -> Iterable[str]:
        return (text for pair in items for text in pair)

    def write(self, items: Iterable[Any], tokenizer: Tokenizer, to: Path, workers: int) -> Corpus:
        def encode(batch: Sequence[tuple[str, str]]) -> Block:
            # Apart, so that a prompt has the ids that it has in generation.
            prompts, answers = map(tokenizer.encode_batch, zip(*batch, strict=True))
            return _block(list(zip(prompts, answers, strict=True)), tokenizer)

        blocks = encode_on_threads(items, encode, workers, lambda pair: sum(map(len, pair)))
        return write_blocks(blocks, tokenizer, to, "pairs")


class _Chat(NamedTuple):
    place: str
    messages: Messages
    characters: int


@dataclass(frozen=True)
class ChatRecords:
    """This format reads chats, which the tokenizer's template turns into pairs."""

    messages_key: str

    def read(self, file: Path, advance: Advance) -> Iterator[_Chat | None]:
        keys = [(self.messages_key, "--messages-key")]
        for place, (messages,) in read_records(file, keys, advance):
            if not (isinstance(messages, list) and all(map(_is_message, messages))):
                raise UsageError(
                    f'{place}: "{self.messages_key}" must be a list of objects that each have a '
                    f'"role" and a "content" string, not {messages!r:.60}: convert the record'
                )
            text = json.dumps(messages, ensure_ascii=False, default=str)
            _check_text(text, place)
            has_answer = any(message["role"] == "assistant" for message in messages[1:])
            yield _Chat(place, messages, len(text)) if has_answer else None

    def texts(self, items: Iterable[_Chat]) -> Iterable[str]:
        raise UsageError("chats need a chat template: give a --tokenizer that has one")

    def write(self, items: Iterable[_Chat], tokenizer: Tokenizer, to: Path, workers: int) -> Corpus:
        template = ChatTemplate(tokenizer)

        def encode(batch: Sequence[_Chat]) -> Block:
            pairs = []
            for chat in batch:
                try:
                    pairs += template.pairs(chat.messages)
                except UsageError as error:
                    raise UsageError(f"{chat.place}: {error}") from None
            return _block(pairs, tokenizer)

        blocks = encode_on_threads(items, encode, workers, lambda chat: chat.characters)
        return write_blocks(blocks, tokenizer, to, "chat")


def choose_format(
    inputs: Sequence[str | Path],
    prompt_key: str | None,
    answer_key: str | None,
    messages_key: str | None,
    json_key: str,
    split: str,
) -> PairRecords | ChatRecords | None:
    """Decide what the input holds, from the flags or else its first record. None means text."""
    if prompt_key is None and answer_key is None and messages_key is None:
        first = find_files(inputs)[0][0]
        is_chat = _has_key(first, "messages") and not _has_key(first, json_key, str)
        return ChatRecords("messages") if is_chat and json_key in ("text", "messages") else None
    if (json_key, split) != ("text", "file"):
        raise UsageError("--json-key and --split are for running text: drop them to read pairs")
    if messages_key is not None:
        if (prompt_key, answer_key) != (None, None):
            raise UsageError("choose --messages-key, or --prompt-key with --answer-key")
        return ChatRecords(messages_key)
    if prompt_key is None or answer_key is None:
        raise UsageError("--prompt-key and --answer-key go together: give both")
    if prompt_key == answer_key:
        raise UsageError(f'--prompt-key and --answer-key are both "{prompt_key}": give two keys')
    return PairRecords(prompt_key, answer_key)


def _has_key(file: Path, key: str, kind: type = list) -> bool:
    with contextlib.suppress(UsageError):  # reading it as text will say what is wrong
        for _, (value,) in read_records(file, [(key, "")], lambda size: None):
            return isinstance(value, kind)
    return False


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    content = message.get("content")
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))


def _check_text(text: str, place: str) -> None:
    if len(text) > DOCUMENT_LIMIT:
        raise UsageError(f"{place}: over {DOCUMENT_LIMIT:,} characters: remove the record")
    check_unicode(text, place)


def _block(pairs: Sequence[tuple[Any, Any]], tokenizer: Tokenizer) -> Block:
    """Join pairs of ids. An empty prompt becomes an end token, as it does in generation."""
    end = [tokenizer.eod_id]
    pairs = [(prompt if len(prompt) else end, answer) for prompt, answer in pairs]
    tokens = np.concatenate([part for pair in pairs for part in (*pair, end) if len(part)])
    prompts, answers = np.array([list(map(len, pair)) for pair in pairs], np.int32).T
    return Block(tokens.astype(token_dtype(tokenizer.vocab_size)), prompts + answers + 1, prompts)
