"""Give out rows by weight, evenly, and say who has any one row without counting up to it.

The takers are the leaves of a binary tree. Of the first n rows that reach a node, the left side
has its share of n, rounded. So no node is ever off by more than half a row.
"""

from bisect import bisect_right
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Taker = TypeVar("Taker", bound=Hashable)

_BITS = 62  # shares are whole numbers of 2**-62, so that the arithmetic is exact


@dataclass(frozen=True)
class _Node:
    left: Any  # a node or a taker
    right: Any
    share: int

    def passes(self, rows: int, to_left: bool) -> int:
        """How many of its first `rows` go to one side."""
        left = (rows * self.share + (1 << _BITS - 1)) >> _BITS
        return left if to_left else rows - left


class Quota(Generic[Taker]):
    """From takers' weights in nested tables. A table's total holds as closely as a taker's."""

    def __init__(self, weights: Mapping[Any, Any]) -> None:
        self._root = _grow(list(weights.items()))[0]
        self._paths: dict[Taker, list[tuple[_Node, bool]]] = dict(_paths(self._root))

    @property
    def takers(self) -> list[Taker]:
        return list(self._paths)

    def taker(self, row: int) -> tuple[Taker, int]:
        """Who has this row, and how many rows they had before it."""
        node = self._root
        while isinstance(node, _Node):
            to_left = node.passes(row + 1, True) > node.passes(row, True)
            node, row = node.left if to_left else node.right, node.passes(row, to_left)
        return node, row

    def count(self, taker: Taker, rows: int) -> int:
        """How many of the first `rows` the taker has."""
        for node, to_left in self._paths[taker]:
            rows = node.passes(rows, to_left)
        return rows

    def row(self, taker: Taker, before: int, rows: int) -> int:
        """Which of `rows` the taker gets after `before` others: the inverse of `taker`."""
        return bisect_right(range(rows), before, key=lambda row: self.count(taker, row + 1))


def _grow(items: Sequence[tuple[Any, Any]]) -> tuple[Any, float]:
    """A tree and its weight."""
    if len(items) == 1:
        taker, weight = items[0]
        return _grow(list(weight.items())) if isinstance(weight, Mapping) else (taker, weight)
    left, left_weight = _grow(items[: len(items) // 2])
    right, right_weight = _grow(items[len(items) // 2 :])
    total = left_weight + right_weight
    return _Node(left, right, round(left_weight / total * 2**_BITS)), total


def _paths(node: Any) -> Iterator[tuple[Any, list[tuple[_Node, bool]]]]:
    if not isinstance(node, _Node):
        yield node, []
        return
    for side, to_left in ((node.left, True), (node.right, False)):
        yield from ((taker, [(node, to_left), *path]) for taker, path in _paths(side))
