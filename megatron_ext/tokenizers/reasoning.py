"""Give an answer back the reasoning that a chat template strips from the turns that it writes.

Such a template is made for prompts, where earlier reasoning is dropped. The model itself writes
the reasoning, between these two tags, and the generation prompt may have written the first.
"""

from __future__ import annotations

OPEN, CLOSE = "<think>", "</think>"


def split_reasoning(content: str) -> tuple[str, str]:
    """Return the reasoning that is written into a message's content, and the rest of it."""
    reasoning, _, rest = content.rpartition(CLOSE)
    return reasoning.lstrip().removeprefix(OPEN), rest


def with_reasoning(written: str, content: str, reasoning: str, opening: str, follows: bool) -> str:
    """Return the answer that goes on from a prompt which ends with `opening`.

    `written` is the template's text for a message with this `content` and separate `reasoning`.
    It `follows` the prompt, or else is the turn as the template writes it by itself.
    """
    if CLOSE in opening:  # the prompt has turned reasoning off
        return written if follows else split_reasoning(written)[1].lstrip()
    is_open = OPEN in opening
    if CLOSE not in written:
        before, tag, rest = content.rpartition(CLOSE)
        if tag:
            space = rest[: len(rest) - len(rest.lstrip())]
            written = f"{before}{CLOSE}{space}{written.lstrip()}"
        elif reasoning or is_open:
            written = f"{OPEN}\n{reasoning.strip()}\n{CLOSE}\n\n{written.lstrip()}"
    if is_open and written.lstrip().startswith(OPEN):
        return written.lstrip().removeprefix(OPEN).removeprefix(opening.rpartition(OPEN)[2])
    return written
