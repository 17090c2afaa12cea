"""An item as tokens that fit the model's context, with a record of what had to go."""

from collections.abc import Sequence
from typing import NamedTuple

from smokyquartz.evaluation.dialect import Dialect
from smokyquartz.evaluation.requests import Request
from smokyquartz.evaluation.styles import Style
from smokyquartz.evaluation.writing import Writing
from smokyquartz.model.cache import common_length
from smokyquartz.sources.conversations import Turn
from smokyquartz.tasks.items import Item
from smokyquartz.tokenizer.engine import Tokenizer

_QUESTION_TOKENS = 64  # that are set aside, so that a story is cut alike for all its questions


class Prompt(NamedTuple):
    text: str
    tokens: list[int]
    shots: int = 0
    truncated: bool = False


class FewShot:
    """The prompts of one subject. With `keeps_shots`, a long one only loses its first tokens."""

    def __init__(
        self, dialect: Dialect, style: Style, title: str, shots: Sequence[Item], keeps_shots: bool
    ) -> None:
        self._dialect, self._style = dialect, style
        texts = [style.shot(item) for item in shots]
        by_need = list(range(len(texts)))
        if style.drops_longest:
            by_need.sort(key=lambda at: len(dialect.tokenizer.encode(texts[at])))
        header = style.header.format(title=title)
        self._openings = {
            count: header + "".join(texts[at] for at in sorted(by_need[:count]))
            for count in ([len(texts)] if keeps_shots else range(len(texts), -1, -1))
        }

    def prompt(self, item: Item, room: int) -> Prompt:
        for shots, opening in self._openings.items():
            text = opening + self._style.question(item)
            if len(tokens := self._dialect.tokenizer.encode_prompt(text)) <= room:
                return Prompt(text, tokens, shots)
        return Prompt(self._dialect.spell(tokens[-room:]), tokens[-room:], shots, truncated=True)

    def choices(self, item: Item) -> tuple[Prompt, Request]:
        context, style = self._dialect.context, self._style
        endings = [style.gap + label for label in style.labels(item)]
        overlap, continuations = _continuations(self._dialect.tokenizer, style.after, endings)
        longest = max(map(len, continuations))
        # The last token is only predicted. An option that is longer than the context loses its end.
        prompt = self.prompt(item, max(context + 1 - longest, 1) + overlap)
        tokens = prompt.tokens[: len(prompt.tokens) - overlap]
        request = Request(tokens, [each[:context] for each in continuations])
        return prompt._replace(truncated=prompt.truncated or longest > context), request


def _continuations(
    tokenizer: Tokenizer, last_line: str, endings: Sequence[str]
) -> tuple[int, list[list[int]]]:
    """Each ending's tokens, after the prompt less this many of its own last ones.

    An ending may merge with the prompt's last mark, as in `:A`. Then all are scored from before it.
    """
    own = tokenizer.encode(last_line)
    wholes = [tokenizer.encode(last_line + ending) for ending in endings]
    shared = min(min(common_length(own, whole), len(whole) - 1) for whole in wholes)
    return len(own) - shared, [whole[shared:] for whole in wholes]


def long_prompt(
    dialect: Dialect, writing: Writing, item: Item, room: int, cuts_middle: bool, shared: bool
) -> Prompt:
    """Of a task with no shots. A `shared` context is one that other items ask about too."""
    text = writing.prompt.format(context=item.context, question=item.question)
    if dialect.chat and writing.chats:
        tokens = dialect.chat.prompt([Turn("user", text)])
    else:
        tokens = dialect.tokenizer.encode_prompt(text)
    if len(tokens) <= room:
        return Prompt(dialect.spell(tokens) if dialect.chat and writing.chats else text, tokens)
    first, spare = room // 2 * cuts_middle, 0
    if shared and cuts_middle:
        asked = len(dialect.tokenizer.encode(f" {item.question}"))
        spare = max(min(_QUESTION_TOKENS, room // 8) - asked, 0)
    tokens = tokens[:first] + tokens[first + spare - room :]
    return Prompt(dialect.spell(tokens), tokens, truncated=True)
