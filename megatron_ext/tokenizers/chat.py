"""Turn chats into prompts and answers through a chat template. Needs the `hf` extra."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from megatron_ext.tokenizers.base import Tokenizer
from megatron_ext.tokenizers.exporting import to_transformers
from megatron_ext.tokenizers.special import encode_with
from megatron_ext.util.errors import UsageError

Messages = Sequence[Mapping[str, Any]]

# This Unicode noncharacter goes into a message's spelling of a special token, so that the spelling
# stays text.
_BREAK = "\ufdd0"


class ChatTemplate:
    """Encodes as transformers' `apply_chat_template`, but no message can forge a special token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.settings.get("chat_template"):
            raise UsageError(
                "chats need a tokenizer with a chat template, and this one has none: give an "
                "instruction-tuned model's to `sagpt prepare --tokenizer`, or use plain prompts"
            )
        self._tokenizer, self._loaded = tokenizer, to_transformers(tokenizer)
        self._special = tokenizer.special_ids()
        self._spelling = re.compile("|".join(map(re.escape, self._special)) or "(?!)")

    def prompt(self, messages: Messages) -> list[int]:
        """Encode a chat so far, up to where the assistant's answer begins."""
        return self._encode(self._render(messages, add_generation_prompt=True))

    def pairs(self, messages: Messages) -> list[tuple[list[int], list[int]]]:
        """Encode each of the assistant's turns as an answer, with all before it as the prompt."""
        turns = (at for at, message in enumerate(messages) if message["role"] == "assistant")
        return [self._pair(messages[: at + 1]) for at in turns if at]

    def _pair(self, messages: Messages) -> tuple[list[int], list[int]]:
        asked = self._render(messages[:-1], add_generation_prompt=True)
        whole = self._render(messages, add_generation_prompt=False)
        if not whole.startswith(asked):
            raise UsageError(
                f"the chat template does not write message {len(messages)} after its own prompt "
                "for it: render the chat yourself, and use --prompt-key and --answer-key"
            )
        prompt, ids = self._encode(asked), self._encode(whole)
        is_cut_cleanly = ids[: len(prompt)] == prompt  # no token reaches across the border
        answer = ids[len(prompt) :] if is_cut_cleanly else self._encode(whole[len(asked) :])
        # Generation stops at the end token, so what the template writes after it is not learned.
        return prompt, list(itertools.takewhile(self._tokenizer.eod_id.__ne__, answer))

    def _render(self, messages: Messages, add_generation_prompt: bool) -> str:
        try:
            return self._loaded.apply_chat_template(
                self._guarded(messages), tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template raises what it likes
            raise UsageError(f"the chat template refuses it ({error}): repair the chat") from None

    def _guarded(self, value: Any) -> Any:
        """Break up every spelling of a special token in the strings of `value`."""
        if isinstance(value, str):
            return self._spelling.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        if isinstance(value, Mapping):  # Parquet fills the keys that a message lacks with nulls
            return {key: self._guarded(each) for key, each in value.items() if each is not None}
        return list(map(self._guarded, value)) if isinstance(value, list) else value

    def _encode(self, text: str) -> list[int]:
        if _BREAK not in text:
            return self._loaded.backend_tokenizer.encode(text, add_special_tokens=False).ids
        return encode_with(
            lambda part: self._tokenizer.encode(part.replace(_BREAK, "")), self._special, text
        )
