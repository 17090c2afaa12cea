"""Blocks as Markdown, in which names from a recipe or a corpus stay text."""

import re
from collections.abc import Iterable, Mapping, Sequence

from smokyquartz.progress import printable
from smokyquartz.reporting.blocks import Listing, Table

Part = str | Table | Listing  # a string is a paragraph of plain text

# An underscore inside a word, as in `zh_web`, marks nothing.
_MARKS = re.compile(r"[\\`*\[\]<>|~$]|(?<![^\W_])_|_(?![^\W_])")


def document(title: str, sections: Mapping[str, Iterable[Part]]) -> str:
    """A section with no name has no heading, and one with no parts is left out."""
    pieces = [f"# {_plain(title)}"]
    for name, parts in sections.items():
        if written := [*map(_written, parts)]:
            pieces += [f"## {name}", *written] if name else written
    return "\n\n".join(pieces) + "\n"


def _plain(text: str) -> str:
    return _MARKS.sub(r"\\\g<0>", " ".join(printable(text).split()))


def _written(part: Part) -> str:
    if isinstance(part, str):
        return _plain(part)
    if isinstance(part, Listing):
        fence = "```" + max(re.findall("`+", part.text), default="")
        return f"{_plain(part.caption)}\n\n{fence}{part.language}\n{printable(part.text)}{fence}"
    rule = "|---" * len(part.names) + "|--:" * len(part.amounts) + "|"
    rows = map(_row, filter(None, [*part.rows, part.total]))
    return "\n".join([_plain(part.caption), "", _row([*part.names, *part.amounts]), rule, *rows])


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_plain, cells))} |"
