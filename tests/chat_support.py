"""Conversations, and a recipe that ends by tuning on them. The text is model-written."""

from support import RECIPE, write_jsonl

CHAT_RECIPE = (
    RECIPE
    + """
[sources.talk]
path = "raw/talk.jsonl"

[[phases]]
name = "chat"
context = 128
steps = 40
learning_rate = 0.02
mix = { talk = 1 }
"""
)
ANSWER = "烟晶是石头。"


def messages(*contents, system=None):
    """The user and the assistant take turns."""
    turns = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def write_talk(folder):
    """Sixty questions with one answer, some of them asked twice, and one that is far too long."""
    talks = [messages(*[f"What is stone {n}?", ANSWER] * (1 + (n % 5 == 0))) for n in range(60)]
    talks.insert(7, messages(" ".join(f"Is stone {n} heavy?" for n in range(90)), ANSWER))
    return write_jsonl(folder / "raw/talk.jsonl", ({"messages": talk} for talk in talks))
