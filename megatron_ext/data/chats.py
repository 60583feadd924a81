"""This module turns a record of any usual shape into a chat that a chat template takes."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from typing import Any

from megatron_ext.tokenizers.chat import REASONING_KEYS, Chat, Message
from megatron_ext.util.errors import UsageError

MESSAGES_KEYS = ("messages", "conversations", "conversation")
SHARED_KEYS = ("system", "tools", "functions", "chat_template_kwargs")  # beside any shape
_SPELLINGS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"),
    "tool": ("tool", "function", "function_response", "tool_response", "observation", "ipython"),
}
ROLES = {spelt: role for role, spellings in _SPELLINGS.items() for spelt in spellings}
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's, whose content is the call as JSON
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def from_messages(values: Mapping[str, Any], key: str) -> Chat:
    """Read OpenAI's or ShareGPT's list of messages."""
    return _chat(values, _messages(values[key], key))


def from_prompt_and_answer(values: Mapping[str, Any], prompt_key: str, answer_key: str) -> Chat:
    """Read TRL's lists of messages, or Alpaca's strings. Only the answer's turns are learned."""
    prompt, answer = values[prompt_key], values[answer_key]
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": with_input(values, prompt_key, answer_key)}]
    if isinstance(answer, str):
        answer = [{"role": "assistant", "content": answer}]
    context = [each | {"weight": 0} for each in _messages(prompt, prompt_key)]
    history = _history(values.get("history") or [])
    return _chat(values, [*history, *context, *_messages(answer, answer_key)])


def question(values: Mapping[str, Any], key: str) -> str | Chat:
    """Read a record as a prompt to be answered. A chat's own last answer is left out."""
    has_chat_keys = any(values.get(name) for name in (*SHARED_KEYS, "history"))
    if key in MESSAGES_KEYS:
        chat = from_messages(values, key)
    elif isinstance(values[key], str) and not has_chat_keys:
        return with_input(values, key, "")
    else:
        chat = from_prompt_and_answer({**values, "": []}, key, "")
    while chat.messages and chat.messages[-1]["role"] == "assistant":
        chat.messages.pop()
    if not chat.messages:
        raise UsageError(f'"{key}" holds no question: repair or remove the record')
    return chat


def with_input(values: Mapping[str, Any], prompt_key: str, answer_key: str) -> str:
    """Return the prompt. Alpaca's `input` follows its `instruction` after a blank line."""
    given = values.get("input") if reads_input(prompt_key, answer_key) else None
    if not isinstance(given, str | None):
        raise UsageError(f'"input" must be a string, not {given!r:.40}: repair the record')
    parts = [values[prompt_key], given] if given and given.strip() else [values[prompt_key]]
    return "\n\n".join(filter(None, parts))


def reads_input(prompt_key: str, answer_key: str) -> bool:
    return prompt_key == "instruction" and answer_key != "input"


def _chat(values: Mapping[str, Any], messages: list[Message]) -> Chat:
    """Add what a record holds beside its messages."""
    if system := values.get("system"):
        first = _message({"role": "system", "content": system})
        if not any(each["role"] == "system" and each["content"] == system for each in messages):
            messages.insert(0, first)
    options = _parsed(values.get("chat_template_kwargs") or {}, dict, '"chat_template_kwargs"')
    tools = _parsed(values.get("tools") or values.get("functions") or [], list, '"tools"')
    return Chat(messages, [_tool(each) for each in tools] or None, options)


def _history(history: Any) -> list[Message]:
    """Read Alpaca's earlier turns, which are learned too."""
    history = _parsed(history, list, '"history"')
    if not all(isinstance(each, list) and len(each) == 2 for each in history):
        raise UsageError('"history" must be a list of [question, answer]: repair the record')
    turns = (zip(("user", "assistant"), each, strict=True) for each in history)
    return [_message({"role": role, "content": text}) for each in turns for role, text in each]


def _messages(listed: Any, key: str) -> list[Message]:
    if isinstance(listed, dict) and all(isinstance(each, list) for each in listed.values()):
        # Older releases of the datasets library store one list for each key.
        rows = itertools.zip_longest(*listed.values())
        listed = [dict(zip(listed, row, strict=True)) for row in rows]
    messages = []
    for number, each in enumerate(_parsed(listed, list, f'"{key}"'), 1):
        try:
            messages.append(_message(_parsed(each, dict, "a message")))
        except UsageError as error:
            raise UsageError(f'message {number} of "{key}": {error}') from None
    return messages


def _message(given: Mapping[str, Any]) -> Message:
    """Return the message with a usual role, a string for content, and its calls in one form."""
    message = {key: value for key, value in given.items() if value is not None}
    role = message.pop("role" if "role" in message else "from", None)
    has_content = not given.keys().isdisjoint(("content", "value", "refusal"))
    has_calls = message.get("tool_calls") or message.get("function_call")
    if not isinstance(role, str) or not (has_content or has_calls or len(message) == 0):
        raise UsageError(
            'messages must each have a "role" and a "content", or a "from" and a "value", and this '
            f"one has {', '.join(map(json.dumps, given)) or 'no key'}: rename them"
        )
    content = message.pop("content" if "content" in message else "value", None)
    if content in (None, []) and ROLES.get(role.strip().lower()) == "user":
        raise UsageError("the user's message is null: repair or remove the record")
    content = content or message.pop("refusal", "")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if (spelt := role.strip().lower()) in _CALL_ROLES:
        spelt, content, calls = "assistant", "", calls or content
    message |= {"role": ROLES.get(spelt, role)} | _content(content, message)
    if calls:
        calls = _parsed(calls, list | dict, "a tool call")
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if message.get("weight", 1) not in (0, 1):
        raise UsageError(f'"weight" must be 0 or 1, not {message["weight"]!r:.20}: change it')
    return message


def _content(content: Any, message: Mapping[str, Any]) -> dict[str, str]:
    """Join the content's parts, and give the reasoning every name that templates know it by."""
    texts: list[Any] = []
    thoughts = [message[key] for key in REASONING_KEYS if message.get(key)][:1]
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind not in (*_TEXT_PARTS, *REASONING_KEYS):
            raise UsageError(f"it has a part of type {kind!r}, and only text is read: remove it")
        text = part.get("text", part.get(kind)) if isinstance(part, dict) else part
        (texts if kind in _TEXT_PARTS else thoughts).append(text)
    for text in (*texts, *thoughts):
        if not isinstance(text, str):
            raise UsageError(f"its content must be text, not {text!r:.40}: repair the record")
    reasoning = dict.fromkeys(REASONING_KEYS, "".join(thoughts)) if any(thoughts) else {}
    return {"content": "".join(texts), **reasoning}


def _call(given: Any) -> dict[str, Any]:
    call = _parsed(given, dict, "a tool call")
    if "function" not in call:
        call = {"type": "function", "function": call} | ({"id": call["id"]} if "id" in call else {})
    function = _parsed(call["function"], dict, "a tool call")
    if not isinstance(function.get("name"), str):
        raise UsageError('a tool call has no "name": repair the record')
    arguments = function.get("arguments", function.get("parameters")) or {}
    _parsed(arguments, dict, f'the "arguments" of {function["name"]}')
    return call | {"function": function | {"arguments": arguments}}


def _tool(given: Any) -> dict[str, Any]:
    """Return a tool in the form that transformers documents. Older files have only its inside."""
    tool = _parsed(given, dict, "a tool")
    return tool if "function" in tool or "type" in tool else {"type": "function", "function": tool}


def _parsed(value: Any, kind: Any, name: str) -> Any:
    """Return a list or an object, which a file may also hold as JSON text."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, kind):
        wanted = "a list" if kind is list else "a JSON object"
        raise UsageError(f"{name} must be {wanted}, not {value!r:.60}: repair the record")
    return parsed
