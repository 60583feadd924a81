"""This module makes a corpus of pairs from records of a prompt and an answer, or of a chat."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron_ext.data import chats
from megatron_ext.data.corpus import Corpus
from megatron_ext.data.indexed import Block, token_dtype
from megatron_ext.data.lines import Advance
from megatron_ext.data.records import Record, read_records
from megatron_ext.data.writer import encode_on_threads, write_blocks
from megatron_ext.tokenizers import Tokenizer
from megatron_ext.tokenizers.chat import Chat, ChatTemplate
from megatron_ext.util.errors import UsageError

PAIR_KEYS = (("prompt", "completion"), ("instruction", "output"))  # TRL's and Alpaca's
SHAPES = (*((key,) for key in chats.MESSAGES_KEYS), *PAIR_KEYS)
NO_ANSWER = "a chat has no answer to learn, and is skipped"
BAD_ANSWER = 'a record has "label": false, which marks a bad answer, and is skipped'
MOST_REMARKS = 100  # of each kind, since every record may bring a key or a role of its own
_SHAPE_KEYS = [key for keys in SHAPES for key in keys]
_FIXES = {  # for a missing key, by the number of keys in the shape
    1: ["choose one with --messages-key"],
    2: ["choose one with --prompt-key", "choose one with --answer-key"],
}
_EMPTY: tuple[Any, ...] = (None, "", [], {})


@dataclass
class Remarks:
    """What the records held that is not in the corpus as they have it."""

    unread_keys: dict[str, None] = field(default_factory=dict)
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)  # a count, and the first place
    chat_tokens: int = 0  # if each chat were read once, up to its last answer

    def skip_keys(self, keys: Iterable[str]) -> None:
        if len(self.unread_keys) < MOST_REMARKS:
            self.unread_keys |= dict.fromkeys(keys)

    def note(self, place: str, text: str) -> None:
        if text not in self.notes and len(self.notes) >= MOST_REMARKS:
            text = "something else is left out or changed"
        count, first = self.notes.get(text, (0, place))
        self.notes[text] = count + 1, first


@dataclass(frozen=True)
class PairFormat:
    """A format of pairs. It reads the keys that the flags name, or else each record's own shape."""

    keys: tuple[str, ...] = ()  # of a prompt and an answer, or of a list of messages
    remarks: Remarks = field(default_factory=Remarks)

    def records(
        self, file: Path, more_keys: Collection[str], advance: Advance
    ) -> Iterator[tuple[Record, tuple[str, ...]]]:
        """Yield each record with the keys of its shape, and remark on those that are not read."""
        keys = self.keys or SHAPES[0]  # a record of no shape is held to that of the one before
        wanted = {*(self.keys or _SHAPE_KEYS), "input", "label", *more_keys}
        for record in read_records(file, wanted, advance):
            keys = self.keys or _shape_of(record) or keys
            for key, fix in zip(keys, _FIXES[len(keys)], strict=True):
                record.get(key, fix)
            verdict = "label" not in keys and str(record.values.get("label")).strip().lower()
            if verdict == "false":  # as in TRL's unpaired preferences
                self.remarks.note(record.place, BAD_ANSWER)
                continue
            if len(record.values) > len(keys):
                read = {*keys, *more_keys} - ({"history"} if len(keys) == 1 else set())
                read |= {"label"} if verdict == "true" else set()
                read |= {"input"} if len(keys) == 2 and chats.reads_input(*keys) else set()
                given = (key for key, value in record.values.items() if value not in _EMPTY)
                self.remarks.skip_keys(key for key in given if key not in read)
            yield record, keys


class PairRecords(PairFormat):
    """This format reads records that each hold a prompt and an answer as plain text."""

    def read(self, file: Path, advance: Advance) -> Iterator[tuple[str, str] | None]:
        for record, keys in self.records(file, (), advance):
            for key in keys:
                if not isinstance(text := record.values[key], str) or len(keys) == 1:
                    raise UsageError(
                        f'{record.place}: "{key}" must be a string, not {text!r:.40}: repair or '
                        "remove the record, and prepare chats apart from plain pairs"
                    )
            pair = record.values[keys[0]], record.values[keys[1]]
            if "input" in record.values:
                with naming(record.place):
                    pair = chats.with_input(record.values, *keys), pair[1]
            for text in pair:
                record.check(text)
            yield pair if any(map(str.strip, pair)) else None

    def texts(self, items: Iterable[tuple[str, str]]) -> Iterable[str]:
        return (text for pair in items for text in pair)

    def write(self, items: Iterable[Any], tokenizer: Tokenizer, to: Path, workers: int) -> Corpus:
        before, after = frame = tokenizer.frame()

        def encode(batch: Sequence[tuple[str, str]]) -> Block:
            # Apart, so that a prompt has the ids that it has in generation.
            prompts, answers = map(tokenizer.encode_batch, zip(*batch, strict=True))
            if before or after:
                prompts = [np.array([*before, *ids, *after]) for ids in prompts]
            return _block(list(zip(prompts, answers, strict=True)), tokenizer)

        blocks = encode_on_threads(items, encode, workers, lambda pair: sum(map(len, pair)))
        return write_blocks(blocks, tokenizer, to, "pairs", frame if any(frame) else None)


class _PlacedChat(NamedTuple):
    place: str
    chat: Chat
    characters: int


class ChatRecords(PairFormat):
    """This format reads chats, which the tokenizer's template turns into pairs."""

    def read(self, file: Path, advance: Advance) -> Iterator[_PlacedChat | None]:
        for record, keys in self.records(file, (*chats.SHARED_KEYS, "history"), advance):
            with naming(record.place):
                if len(keys) == 1:
                    chat = chats.from_messages(record.values, *keys)
                else:
                    chat = chats.from_prompt_and_answer(record.values, *keys)
                text = json.dumps(chat, ensure_ascii=False, default=str)
            record.check(text)
            yield _PlacedChat(record.place, chat, len(text))

    def texts(self, items: Iterable[_PlacedChat]) -> Iterable[str]:
        raise UsageError("chats need a chat template: give a --tokenizer that has one")

    def write(self, items: Iterable[Any], tokenizer: Tokenizer, to: Path, workers: int) -> Corpus:
        encode = partial(_encode_chats, ChatTemplate(tokenizer), tokenizer)

        def blocks() -> Generator[Block]:
            has_pairs = False
            batches = encode_on_threads(items, encode, workers, lambda each: each.characters)
            with contextlib.closing(batches):
                for block, keys, notes, once in batches:  # in order, whatever the workers
                    self.remarks.chat_tokens += once
                    self.remarks.skip_keys(f"{key} (of a message)" for key in sorted(keys))
                    for place, text in notes:
                        self.remarks.note(place, text)
                    if block:
                        has_pairs = True
                        yield block
            if self.remarks.notes and not has_pairs:
                reasons = "; ".join(self.remarks.notes)
                raise UsageError(f"no record has an answer to learn: {reasons}")

        return write_blocks(blocks(), tokenizer, to, "chat")


def _encode_chats(
    template: ChatTemplate, tokenizer: Tokenizer, batch: Sequence[_PlacedChat]
) -> tuple[Block | None, set[str], list[tuple[str, str]], int]:
    """Return the pairs, the unread keys, each note with its place, and the chats' own tokens."""
    pairs: list[tuple[list[int], list[int]]] = []
    keys, notes, once = set(), [], 0
    for place, chat, _ in batch:
        said: list[str] = []
        with naming(place):
            own = list(template.pairs(chat, said.append))
        pairs += own
        once += sum(map(len, own[-1])) + 1 if own else 0
        keys |= template.unread_keys(chat)
        notes += [(place, text) for text in said] + ([] if own else [(place, NO_ANSWER)])
    return _block(pairs, tokenizer) if pairs else None, keys, notes, once


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
    except RecursionError:
        raise UsageError(f"{place}: it is nested too deeply: remove the record") from None


def choose_format(
    first_file: Path,
    prompt_key: str | None,
    answer_key: str | None,
    messages_key: str | None,
    json_key: str,
    split: str,
    has_template: bool,
) -> PairRecords | ChatRecords | None:
    """Decide what the input holds, from the flags or else its first record. None means text."""
    keys = _asked_keys(prompt_key, answer_key, messages_key)
    if keys and (json_key, split) != ("text", "file"):
        raise UsageError("--json-key and --split are for running text: drop them to read pairs")
    first = first_record(first_file, {json_key, *keys, *_SHAPE_KEYS})
    shape = keys
    if not keys:
        is_text = not first or isinstance(first.values.get(json_key), str)
        shape = () if is_text or json_key not in ("text", "messages") else _shape_of(first)
    if not shape:
        return None
    has_messages = first and any(isinstance(first.values.get(key), list) for key in shape)
    is_instruction = not keys and shape == PAIR_KEYS[1] and has_template
    is_chat = len(shape) == 1 or has_messages or is_instruction
    return ChatRecords(keys) if is_chat else PairRecords(keys)


def first_record(file: Path, keys: Collection[str]) -> Record | None:
    with contextlib.suppress(UsageError):  # reading all of it will say what is wrong
        return next(read_records(file, keys, lambda size: None), None)
    return None


def _asked_keys(prompt: str | None, answer: str | None, messages: str | None) -> tuple[str, ...]:
    if messages is not None:
        if (prompt, answer) != (None, None):
            raise UsageError("choose --messages-key, or --prompt-key with --answer-key")
        return (messages,)
    if prompt is None and answer is None:
        return ()
    if prompt is None or answer is None:
        raise UsageError("--prompt-key and --answer-key go together: give both")
    if prompt == answer:
        raise UsageError(f'--prompt-key and --answer-key are both "{prompt}": give two keys')
    return prompt, answer


def _shape_of(record: Any) -> tuple[str, ...]:
    """Return the keys of the first usual shape that a record has, if any."""
    shapes = list(filter(set(record.values).issuperset, SHAPES))
    # A table gives each row the keys of all shapes, with nulls for those of the others.
    return min(shapes, key=lambda keys: any(record.values[k] is None for k in keys), default=())


def _block(pairs: Sequence[tuple[Any, Any]], tokenizer: Tokenizer) -> Block:
    """Join pairs of ids. An empty prompt becomes an end token, as it does in generation."""
    end = [tokenizer.eod_id]
    pairs = [(prompt if len(prompt) else end, answer) for prompt, answer in pairs]
    tokens = np.concatenate([part for pair in pairs for part in (*pair, end) if len(part)])
    prompts, answers = np.array([list(map(len, pair)) for pair in pairs], np.int32).T
    return Block(tokens.astype(token_dtype(tokenizer.vocab_size)), prompts + answers + 1, prompts)
