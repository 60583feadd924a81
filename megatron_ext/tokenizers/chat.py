"""Turn chats into prompts and answers through a chat template. Needs the `hf` extra."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from megatron_ext.tokenizers.base import Tokenizer
from megatron_ext.tokenizers.exporting import to_transformers
from megatron_ext.tokenizers.reasoning import CLOSE, OPEN, split_reasoning, with_reasoning
from megatron_ext.tokenizers.special import encode_with
from megatron_ext.util.errors import UsageError

Message = dict[str, Any]
Note = Callable[[str], None]  # is told each time that something is left out or changed

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_KNOWN_KEYS = ("role", "content", "weight", "tool_calls", "tool_call_id", *REASONING_KEYS)
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
# This Unicode noncharacter goes into a message's spelling of a special token, so that the spelling
# stays text.
_BREAK = "\ufdd0"
_QUESTION, _ANSWER = "7302958146", "5819403627"  # stand-ins that no template changes


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    options: Mapping[str, Any] = {}  # further variables of the template

    def up_to(self, count: int, *more: Message) -> Chat:
        return self._replace(messages=[*self.messages[:count], *more])


class ChatTemplate:
    """Encodes as transformers' `apply_chat_template`, but no message can forge a special token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.settings.get("chat_template"):
            raise UsageError(
                "chats need a tokenizer with a chat template, and this one has none: give an "
                "instruction-tuned model's to `sagpt prepare --tokenizer`, or use plain prompts"
            )
        self._tokenizer, self._loaded = tokenizer, to_transformers(tokenizer)
        self._source, self._special = str(self._loaded.chat_template), tokenizer.special_ids()
        self._reasons = OPEN in self._source or CLOSE in self._source
        # An answer that reasons must be able to spell the tags, special or not.
        guarded = self._special.keys() - ({OPEN, CLOSE} if self._reasons else set())
        self._spelling = re.compile("|".join(map(re.escape, sorted(guarded))) or "(?!)")
        self._opening = functools.lru_cache(64)(self._find_opening)

    def prompt(self, messages: list[Message], *tools_and_options: Any) -> list[int]:
        """Encode a chat so far, up to where the assistant's answer begins."""
        chat = self._prepared(Chat(messages, *tools_and_options), lambda _: None)
        return self._encode(self._render(chat, asks=True))

    def _prepared(self, chat: Chat, note: Note) -> Chat:
        messages = self._guarded(list(map(self._with_arguments, chat.messages)))
        chat = Chat(messages, self._guarded(chat.tools), chat.options)
        self._check_chat(chat, note)
        return chat

    def unread_keys(self, chat: Chat) -> set[str]:
        """Name the keys of its messages that mean nothing here or to the template."""
        keys = {key for message in chat.messages for key in message}.difference(_KNOWN_KEYS)
        return {key for key in keys if not re.search(rf"[.'\"]{re.escape(key)}\b", self._source)}

    def pairs(self, chat: Chat, note: Note) -> Iterator[tuple[list[int], list[int]]]:
        """Encode each of the assistant's turns as an answer, with all before it as the prompt."""
        chat = self._prepared(chat, note)
        checked = 0  # the messages that are known to be in a prompt
        for at, message in enumerate(chat.messages):
            if message["role"] != "assistant" or not message.get("weight", 1):
                continue
            if not at:
                note("an answer opens its chat, so it is context and is not learned")
                continue
            asked = self._render(chat.up_to(at), asks=True)
            self._check_prompt(chat.up_to(at), asked, checked, note)
            checked = at + 1
            if (answer := self._answer(chat.up_to(at + 1), asked, note)) is not None:
                yield self._encode_pair(asked, answer)
        if 0 < checked < len(chat.messages):
            note("a chat has messages after its last answer, which are left out")

    def _with_arguments(self, message: Message) -> Message:
        """Give its calls' arguments the form that the template writes as JSON, once."""
        if "tool_calls" not in message:
            return message
        calls = []
        for call in message["tool_calls"]:
            given = call["function"]["arguments"]
            if isinstance(given, str) != self._joins_arguments:
                as_text = functools.partial(json.dumps, ensure_ascii=False, default=str)
                given = as_text(given) if self._joins_arguments else json.loads(given)
            calls.append(call | {"function": call["function"] | {"arguments": given}})
        return message | {"tool_calls": calls}

    @functools.cached_property
    def _joins_arguments(self) -> bool:
        """Tell whether the template takes a call's arguments as text. Most take an object."""

        def written(arguments: Any) -> str:
            function = {"name": "f", "arguments": arguments}
            calls = [{"id": "a" * 9, "type": "function", "function": function}]
            answer = {"role": "assistant", "content": "", "tool_calls": calls}
            try:
                return self._render(Chat([{"role": "user", "content": "?"}, answer]), asks=False)
            except UsageError:
                return ""

        text = json.dumps(arguments := {_QUESTION: _ANSWER})
        return text in written(text) and text not in written(arguments)

    def _check_chat(self, chat: Chat, note: Note) -> None:
        for message in chat.messages:
            if message["role"] == "developer" and "developer" not in self._source:
                message["role"] = "system"
            if message["role"] not in _KNOWN_ROLES:
                note(f"the role {message['role']!r} is unknown, so its message is not learned")
            if message["role"] in ("user", "tool") and not message["content"].strip():
                note(f"a message of the role {message['role']!r} is empty, and is kept")
        if any(_BREAK in message["content"] for message in chat.messages):
            note("a chat spells a special token, which stays text")

    def _check_prompt(self, chat: Chat, asked: str, first: int, note: Note) -> None:
        """Note the tools, and the messages from `first` on, that the template leaves out."""
        if chat.tools and not first and asked == self._render(chat._replace(tools=None), asks=True):
            note("the chat template does not write a record's tools, so its prompts lack them")
        for at, message in enumerate(chat.messages[first:], first):
            is_there = message["role"] == "assistant" or message["content"].strip() in asked
            if not (is_there or self._writes(chat, at, asks=True)):
                note(f"the chat template leaves a message of the role {message['role']!r} out")

    def _answer(self, chat: Chat, asked: str, note: Note) -> str | None:
        """Return the text that the model should write after `asked`, or None if it cannot be."""
        message, at = chat.messages[-1], len(chat.messages) - 1
        calls, reasoning = message.get("tool_calls"), message.get(REASONING_KEYS[0], "")
        opened = self._opening(json.dumps(chat.options, default=str))
        whole = self._render(chat, asks=False)
        follows = whole.startswith(asked)
        text = whole[len(asked) :] if follows else self._body(chat, whole, asked)
        text = text.partition(self._loaded.eos_token)[0]  # where generation stops
        if calls and not self._has_calls(chat, text, whole):
            note("the chat template cannot write a tool call, so that answer is not learned")
            return None
        thinks = self._reasons and OPEN in opened and CLOSE not in opened
        if self._reasons:
            text = with_reasoning(text, message["content"], reasoning, opened, follows)
        if thinks and CLOSE not in message["content"] and not reasoning:
            note("an answer has no reasoning, so it closes the prompt's <think> at once")
        inline, content = split_reasoning(message["content"])
        if _squeezed(reasoning or inline).lower() not in _squeezed(text).lower():
            note("the chat template cannot write an answer's reasoning, which is left out")
        if _squeezed(content) not in _squeezed(text):
            if not self._writes(chat, at, asks=False):
                beside = "beside its tool call, which alone is learned" if calls else "at all"
                note(f"the chat template does not write an answer's text {beside}")
                return text if calls else None
            note("the chat template changes an answer, or leaves out a part such as its reasoning")
        if not (content.strip() or calls or reasoning or inline):
            note("an answer is empty, and is not learned")
            return None
        return text

    def _has_calls(self, chat: Chat, text: str, whole: str) -> bool:
        """Tell whether the answer's `text` has all of its calls. It may also just name them."""
        message = chat.messages[-1]
        names = [call["function"]["name"] for call in message["tool_calls"]]
        without = {key: value for key, value in message.items() if key != "tool_calls"}
        has_names = all(text.count(name) >= names.count(name) for name in names)
        if has_names and any(name in message["content"] for name in names):
            return whole != self._render(chat.up_to(-1, without), asks=False)
        return has_names

    def _body(self, chat: Chat, whole: str, asked: str) -> str:
        """Find the last turn in `whole`, where the template writes a prompt in another way."""
        stand_in = chat.up_to(-1, {"role": "assistant", "content": _ANSWER})
        head, found, _ = self._render(stand_in, asks=False).rpartition(_ANSWER)
        if not found:
            raise UsageError("the chat template writes no answer: give another --tokenizer")
        # A turn with reasoning or a call may leave that head before its end.
        head = head[: head.rindex(OPEN)] if head.rstrip().endswith(CLOSE) else head
        if not whole.startswith(head := head.rstrip()):
            raise UsageError(
                f"the chat template writes the turns before message {len(chat.messages)} in a way "
                'that depends on it, so its answer cannot be found: give it "weight": 0'
            )
        return whole[len(head) :].removeprefix(asked[len(asked.rstrip()) :])

    def _find_opening(self, options: str) -> str:
        """Return what the generation prompt writes after the question, such as an open <think>."""
        question = Chat([{"role": "user", "content": _QUESTION}], None, json.loads(options))
        try:
            return self._render(question, asks=True).rpartition(_QUESTION)[2]
        except UsageError:  # it needs more than a question
            return ""

    def _writes(self, chat: Chat, at: int, asks: bool) -> bool:
        """Tell whether the template writes a message's content, even if escaped or changed."""
        changed = chat.up_to(at, chat.messages[at] | {"content": _ANSWER}, *chat.messages[at + 1 :])
        return _ANSWER in self._render(changed, asks)

    def _encode_pair(self, asked: str, answer: str) -> tuple[list[int], list[int]]:
        prompt, ids = self._encode(asked), self._encode(asked + answer)
        is_cut_cleanly = ids[: len(prompt)] == prompt  # no token reaches across the border
        ids = ids[len(prompt) :] if is_cut_cleanly else self._encode(answer)
        return prompt, list(itertools.takewhile(self._tokenizer.eod_id.__ne__, ids))

    def _render(self, chat: Chat, asks: bool) -> str:
        try:
            return self._loaded.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                tokenize=False,
                add_generation_prompt=asks,
                **chat.options,
            )
        except Exception as error:  # a template raises what it likes
            raise UsageError(f"the chat template refuses it ({error}): repair the chat") from None

    def _guarded(self, value: Any) -> Any:
        """Break up every spelling of a special token in the strings of `value`."""
        if isinstance(value, str):
            return self._spelling.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        if isinstance(value, Mapping):
            return {self._guarded(key): self._guarded(each) for key, each in value.items()}
        return list(map(self._guarded, value)) if isinstance(value, list) else value

    def _encode(self, text: str) -> list[int]:
        if _BREAK not in text:
            return self._loaded.backend_tokenizer.encode(text, add_special_tokens=False).ids
        return encode_with(
            lambda part: self._tokenizer.encode(part.replace(_BREAK, "")), self._special, text
        )


def _squeezed(text: str) -> str:
    return "".join(text.split())
