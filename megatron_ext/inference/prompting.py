"""Turn a user's text into a prompt as the model was trained to read it, and ids back into text."""

from __future__ import annotations

from functools import partial

from megatron_ext.models.architecture import Architecture
from megatron_ext.tokenizers import Tokenizer
from megatron_ext.tokenizers.chat import ChatTemplate
from megatron_ext.tokenizers.special import decode_with, encode_with


class Prompting:
    """Encodes prompts for one model. `chat` overrides whether they go through its chat template."""

    def __init__(self, model: Architecture, tokenizer: Tokenizer, chat: bool | None = None) -> None:
        self._model, self._tokenizer = model, tokenizer
        is_chat = model.objective.chat if chat is None else chat
        self._template = ChatTemplate(tokenizer) if is_chat else None
        # An imported model has met its tokenizer's start token before every text.
        self._start = (
            tokenizer.frame()[0] if model.origin and model.objective.continues_text else []
        )
        # A model with a chat template or special tokens answers a prompt, and does not carry it on.
        self.answers = is_chat or bool(model.objective.special_ids)

    def encode(self, text: str) -> list[int]:
        if self._template:
            return self._template.prompt([{"role": "user", "content": text}])
        special = self._model.objective.special_ids
        return self._start + encode_with(self._tokenizer.encode, special, text)

    def decode(self, prompt: list[int], new: list[int]) -> str:
        """Spell a continuation after its prompt, since a tokenizer may drop a first space."""
        objective = self._model.objective
        if objective.prompt(prompt)[-1:] == [self._model.end_token_id]:  # then a new text begins
            prompt = []
        spell = partial(decode_with, self._tokenizer, objective.special_ids)
        return spell(prompt + new)[len(spell(prompt)) :]
