"""Turn a user's text into a prompt as the model was trained to read it, and ids back into text."""

from __future__ import annotations

from functools import cached_property, partial

from megatron_ext.models.architecture import Architecture
from megatron_ext.tokenizers import Tokenizer
from megatron_ext.tokenizers.chat import Chat, ChatTemplate
from megatron_ext.tokenizers.special import decode_with, encode_with
from megatron_ext.util.errors import UsageError


class Prompting:
    """Encodes prompts for one model. `chat` overrides whether they go through its chat template."""

    def __init__(self, model: Architecture, tokenizer: Tokenizer, chat: bool | None = None) -> None:
        self.model, self._tokenizer, self._allows_chats = model, tokenizer, chat is not False
        self._is_chat = is_chat = model.objective.chat if chat is None else chat
        if is_chat:
            self._template  # noqa: B018 (it refuses a tokenizer without one)
        # An imported model has met its tokenizer's start token before every text.
        self._start = (
            tokenizer.frame()[0] if model.origin and model.objective.continues_text else []
        )
        # A model with a chat template or special tokens answers a prompt, and does not carry it on.
        self.answers = is_chat or bool(model.objective.special_ids)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    def encode(self, text: str | Chat) -> list[int]:
        if isinstance(text, Chat):
            if not self._allows_chats:
                raise UsageError("this is a chat, and --no-chat leaves out the chat template")
            return self._template.prompt(*text)
        if self._is_chat:
            return self._template.prompt([{"role": "user", "content": text}])
        special = self.model.objective.special_ids
        return self._start + encode_with(self._tokenizer.encode, special, text)

    def decode(self, prompt: list[int], new: list[int]) -> str:
        """Spell a continuation after its prompt, since a tokenizer may drop a first space."""
        objective = self.model.objective
        if objective.prompt(prompt)[-1:] == [self.model.end_token_id]:  # then a new text begins
            prompt = []
        spell = partial(decode_with, self._tokenizer, objective.special_ids)
        return spell(prompt + new)[len(spell(prompt)) :]
