"""What the report is made of. The page and the cards each have one way to show these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Figure:
    caption: str
    charts: Sequence[str]  # SVG, from `charts`


@dataclass(frozen=True)
class Table:
    """Columns of names, set to the left, and then of amounts, set to the right."""

    caption: str
    names: Sequence[str]
    amounts: Sequence[str]
    rows: Sequence[Sequence[str]]
    total: Sequence[str] = field(default_factory=list)


@dataclass(frozen=True)
class Quote:
    heading: str
    origin: str
    text: str  # masked


@dataclass(frozen=True)
class Quotes:
    caption: str
    groups: Mapping[str, Sequence[Quote]]  # each is folded away under its heading


@dataclass(frozen=True)
class Listing:
    caption: str
    language: str
    text: str


Block = Figure | Table | Quotes | Listing
