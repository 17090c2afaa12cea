"""Redact personal data (PII) in excerpts of a text, and in the history of its edits.

PII is found in the surrounding text before an excerpt is cut, so half a phone number stays hidden.
An edit can also make or break a pattern: a phone number with an invisible character in it matches
only once that has gone. So PII that is found in one version is carried into the others.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from smokyquartz.core.text.kernel import Offsets, UInt8Array
from smokyquartz.data.cleaning.edit_buffer import EditBuffer, undo_edits
from smokyquartz.data.cleaning.patterns import builtin_table
from smokyquartz.data.cleaning.pii import mask_pii
from smokyquartz.lineage.results import EditInContext

_MARGIN_BYTES = 8192  # searched on both sides of an excerpt; the longest secret is a private key

_CONTEXT_BYTES = 48
_RESPELLING_BYTES = 256  # a longer edit rewrites text, and is not one value in another spelling


class AuditEdit(TypedDict):
    """One edit, as the `edits` column of `audit/` stores it."""

    name: str
    at: int  # the byte offset of `new` in the text after this edit's pass
    old: str
    new: str


class RedactedText(NamedTuple):
    """UTF-8 text with a label for each byte: 0, or the number of the placeholder that hides it."""

    text: UInt8Array
    labels: UInt8Array

    def render(self, start: int = 0, end: int | None = None) -> str:
        """Decode a range of bytes, with placeholders in place of personal data."""
        text, labels = self.text[start:end], self.labels[start:end]
        if not labels.any():
            return str(text.data, "utf-8")
        bounds = [0, *(np.flatnonzero(np.diff(labels)) + 1).tolist(), len(labels)]
        return "".join(
            _placeholders()[labels[a]] or str(text[a:b].data, "utf-8") for a, b in pairwise(bounds)
        )

    def render_with_context(self, start: int, end: int, context: int) -> tuple[str, str, str]:
        """Render about `context` bytes before a range, the range itself, and as much after it."""
        first, last = (
            character_start(self.text, offset) for offset in (start - context, end + context)
        )
        return self.render(first, start), self.render(start, end), self.render(end, last)


class Excerpt(NamedTuple):
    """The bytes from `start` to `end` of a document."""

    text: UInt8Array
    language: str | None
    start: int
    end: int

    def in_characters(self) -> tuple[int, int]:
        """Return the start and end as character offsets."""
        start = _count_characters(self.text[: self.start])
        return start, start + _count_characters(self.text[self.start : self.end])


def default_masks(language: str | None) -> list[str]:
    """Return cleaning's default masks, whatever the recipe set. Numbers in code are not masked."""
    return list(
        builtin_table("rules")["kinds"]["code"]["masks"]
        if language == "code"
        else builtin_table("masks")
    )


def character_start(text: UInt8Array, offset: int) -> int:
    """Return the offset of the character that holds a byte, clamped to the text's ends."""
    offset = min(max(offset, 0), len(text))
    while offset < len(text) and text[offset] & 0xC0 == 0x80:
        offset -= 1
    return offset


def whole_characters(text: UInt8Array, start: int, end: int) -> tuple[int, int]:
    """Widen a range of bytes so that it splits no character."""
    while end < len(text) and text[end] & 0xC0 == 0x80:
        end += 1
    return character_start(text, start), end


def redact_excerpts(excerpts: Sequence[Excerpt], context: int) -> list[tuple[str, str, str]]:
    """Render each excerpt with its context, widened to the whole of any PII that it touches."""
    windows = redact_windows(excerpts, context)
    return [
        window.render_with_context(
            *widen_to_labels(window.labels, excerpt.start - first, excerpt.end - first), context
        )
        for excerpt, (first, window) in zip(excerpts, windows, strict=True)
    ]


def redact_windows(excerpts: Sequence[Excerpt], context: int) -> list[tuple[int, RedactedText]]:
    """Find the PII in a wide window around each excerpt. Return the windows with their offsets."""
    reach = context + _MARGIN_BYTES
    firsts = [character_start(excerpt.text, excerpt.start - reach) for excerpt in excerpts]
    windows = [
        excerpt.text[first : character_start(excerpt.text, excerpt.end + reach)]
        for excerpt, first in zip(excerpts, firsts, strict=True)
    ]
    # A window may start inside a code fence, and its prose would then be taken for code.
    languages = [excerpt.language for excerpt in excerpts]
    return list(zip(firsts, _find_pii(windows, languages, as_prose=True), strict=True))


class EditHistory(NamedTuple):
    """A record's raw text, its edits in order, and its final text."""

    raw: str
    changes: list[EditInContext]
    final: str


def replay_edits(
    text: str,
    edits: Sequence[AuditEdit],
    language: str | None,
    *,
    redact: bool,
    as_prose: bool = False,
) -> EditHistory:
    """Rebuild a record's history from its final text and its `edits` in `audit/`.

    With `as_prose`, it also redacts the numbers that cleaning leaves in code blocks and tables.
    """
    passes, texts = _split_passes(edits), [text]
    for pass_edits in reversed(passes):
        texts.insert(0, undo_edits(texts[0], pass_edits))
    encoded = [np.frombuffer(version.encode(), np.uint8) for version in texts]
    versions = [RedactedText(version, np.zeros_like(version)) for version in encoded]
    bounds = [_edit_bounds(pass_edits) for pass_edits in passes]
    if redact:
        versions = [_find_pii([version], [language], as_prose=as_prose)[0] for version in encoded]
        for number in [*reversed(range(len(passes))), *range(len(passes))]:
            _propagate_labels(versions[number], versions[number + 1], *bounds[number])
    changes = []
    for number, (pass_edits, (olds, news)) in enumerate(zip(passes, bounds, strict=True)):
        for edit, old, new in zip(pass_edits, olds.tolist(), news.tolist(), strict=True):
            before, removed, after = versions[number].render_with_context(
                old[0], old[1], _CONTEXT_BYTES
            )
            changes.append(
                EditInContext(
                    edit["name"], before, removed, versions[number + 1].render(*new), after
                )
            )
    return EditHistory(versions[0].render(), changes, versions[-1].render())


@cache
def _placeholders() -> list[str]:
    """The placeholder of each label. Label 0 has none."""
    return ["", *dict.fromkeys(entry["becomes"] for entry in builtin_table("masks").values())]


def _count_characters(text: UInt8Array) -> int:
    return int(np.count_nonzero(text.view(np.int8) >= -0x40))


def _edit_bounds(edits: Sequence[AuditEdit]) -> tuple[Offsets, Offsets]:
    """Return the byte range of each edit of one pass: in the text before the pass, and after it."""
    sizes = [(edit["at"], len(edit["old"].encode()), len(edit["new"].encode())) for edit in edits]
    at, old, new = np.array(sizes, np.int64).reshape(-1, 3).T
    old_ends = at + new + np.cumsum(old - new)
    return np.column_stack([old_ends - old, old_ends]), np.column_stack([at, at + new])


def _find_pii(
    texts: Sequence[UInt8Array], languages: Sequence[str | None], *, as_prose: bool
) -> list[RedactedText]:
    """Label the bytes of personal data in each text, with cleaning's default masks."""
    redacted = [RedactedText(text, np.zeros(len(text), np.uint8)) for text in texts]
    for is_code in {language == "code" for language in languages}:
        group = [
            item
            for item, language in zip(redacted, languages, strict=True)
            if (language == "code") == is_code
        ]
        masks = default_masks("code" if is_code else None)
        buffer = EditBuffer(pa.array([item.text.tobytes() for item in group], pa.string()), masks)
        mask_pii(buffer, masks, np.ones(len(group), bool), as_prose=as_prose)
        for item, edits in zip(group, buffer.edits().to_pylist(), strict=True):
            for edit, (start, end) in zip(edits, _edit_bounds(edits)[0], strict=True):
                item.labels[start:end] = _placeholders().index(edit["new"])
    return redacted


def widen_to_labels(labels: UInt8Array, start: int, end: int) -> tuple[int, int]:
    """Extend a range of bytes to the ends of the labelled runs that it cuts."""
    while 0 < start < end and labels[start] and labels[start - 1] == labels[start]:
        start -= 1
    while start < end < len(labels) and labels[end] and labels[end - 1] == labels[end]:
        end += 1
    return start, end


def _split_passes(edits: Sequence[AuditEdit]) -> list[list[AuditEdit]]:
    """Split edits into passes. A pass edits from left to right, and all masks are one pass."""
    passes: list[list[AuditEdit]] = []
    name, reached = None, 0
    for edit in edits:
        pass_name = "mask" if edit["name"].startswith("mask_") else edit["name"]
        if pass_name != name or edit["at"] < reached:
            passes.append([])
        passes[-1].append(edit)
        name, reached = pass_name, edit["at"] + len(edit["new"].encode())
    return passes


def _propagate_labels(
    earlier: RedactedText, later: RedactedText, olds: Offsets, news: Offsets
) -> None:
    """Copy PII labels between the versions before and after one pass."""
    kept_before, kept_after = _outside(olds, len(earlier.text)), _outside(news, len(later.text))
    shared = np.maximum(earlier.labels[kept_before], later.labels[kept_after])
    earlier.labels[kept_before] = later.labels[kept_after] = shared
    for (first, last), (start, end) in zip(olds.tolist(), news.tolist(), strict=True):
        if 0 < end - start <= _RESPELLING_BYTES and (label := later.labels[start:end].max()):
            earlier.labels[first:last] = label


def _outside(bounds: Offsets, size: int) -> NDArray[np.bool_]:
    """Return a mask of the bytes that lie outside all of the ranges."""
    lengths = np.diff(bounds.ravel(), prepend=0, append=size)
    return np.repeat(np.arange(len(lengths)) % 2 == 0, lengths)
