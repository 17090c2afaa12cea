"""A conversation as a document's text: each turn is a line such as `⟦user⟧`, then its content.

Cleaning, deduplication and tracing read that as any other text. Content has each `⟦` doubled, so
nothing that a speaker says can pass for a turn of another.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

ROLES = ("system", "user", "assistant", "tool")
_NO_LOSS = ", no loss"
_HEADING = f"⟦({'|'.join(ROLES)})({_NO_LOSS})?⟧"
OPENING = f"^{_HEADING}\n"  # the pattern of a conversation's start, for Python and for Arrow
_BETWEEN_TURNS = re.compile(f"(?:^|\n){_HEADING}(?=\n|$)")


class Turn(NamedTuple):
    role: str
    content: str
    learnt: bool = False  # whether training has a loss on it


def conversation_text(turns: Iterable[Turn]) -> str:
    return "\n".join(
        f"⟦{role}{_NO_LOSS if role == 'assistant' and not learnt else ''}⟧\n"
        + content.replace("⟦", "⟦⟦")
        for role, content, learnt in turns
    )


def is_conversation(text: str) -> bool:
    return re.match(OPENING, text) is not None


def turns_of(text: str) -> list[Turn]:
    _, *parts = _BETWEEN_TURNS.split(text)
    return [
        Turn(role, content[1:].replace("⟦⟦", "⟦"), role == "assistant" and not no_loss)
        for role, no_loss, content in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    ]
