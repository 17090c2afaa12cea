"""Replace personal data with the name of its sort, in text, URLs and JSON."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smokyquartz.cleaning.edits import Draft, Patch
from smokyquartz.cleaning.mask_checks import CHECKS
from smokyquartz.cleaning.patterns import entry_named
from smokyquartz.cleaning.tables import table
from smokyquartz.text.kernel import Texts
from smokyquartz.text.spans import Spans

_CONTEXT_BYTES = 48
_AFTER_KEY = '": "'


def mask(draft: Draft, masks: Sequence[str], wanted: np.ndarray) -> None:
    """Mask the wanted rows. Each edit is named `mask_` and the name of its mask."""
    taken = np.zeros((2, 0), np.int64)
    found = []
    for name in masks:
        spans = draft.find(name)
        spans = spans.where(wanted[spans.rows] & _clear_of(taken, spans))
        spans = spans.where(_confirm(name, draft.texts, spans))
        taken = np.sort(np.hstack([taken, spans[1:]]))
        found.append(spans)
    # All at once: each change would cost its text another pass.
    spans = Spans(*np.hstack([np.zeros((3, 0), np.int64), *found]))
    order = np.argsort(spans.starts)
    which = np.repeat(np.arange(len(masks)), [len(each.rows) for each in found])[order]
    names = pa.array([f"mask_{name}" for name in masks], pa.string()).take(which)
    new = pa.array([entry_named(name)["becomes"] for name in masks], pa.string()).take(which)
    draft.apply(names, Patch(spans.where(order), new))


def _clear_of(taken: np.ndarray, spans: Spans) -> np.ndarray:
    starts, ends = taken
    return np.asarray(
        np.searchsorted(starts, spans.ends) == np.searchsorted(ends, spans.starts, "right")
    )


def _confirm(name: str, texts: Texts, spans: Spans) -> np.ndarray:
    data, check = texts.data.data, CHECKS[name]
    begins = np.maximum(spans.starts - _CONTEXT_BYTES, texts.offsets[spans.rows])
    stops = np.minimum(spans.ends + _CONTEXT_BYTES, texts.offsets[spans.rows + 1])
    verdicts = [
        check(
            str(data[a:b], "utf-8", "ignore"),
            str(data[b:c], "utf-8"),
            str(data[c:d], "utf-8", "ignore"),
        )
        for a, b, c, d in np.column_stack([begins, spans.starts, spans.ends, stops]).tolist()
    ]
    return np.array(verdicts, bool)


def mask_strings(strings: pa.Array, masks: Sequence[str]) -> pa.Array:
    """Nulls stay null."""
    draft = Draft(strings.fill_null(""), masks)
    mask(draft, masks, np.ones(len(strings), bool))
    return pc.if_else(strings.is_null(), strings, draft.strings)


def mask_text(text: str) -> str:
    """The text with its personal data masked, as cleaning does by default."""
    masked: str = mask_strings(pa.array([text]), list(table("masks")))[0].as_py()
    return masked


def mask_json(objects: pa.Array, masks: Sequence[str]) -> pa.Array:
    """Mask what JSON texts hold, and keep them JSON."""
    # An escape hides the edge of what follows it, so look for personal data without them.
    plain = pc.replace_substring_regex(objects, r"\\[bfnrt]?", " ")
    plain = pc.utf8_trim(plain, "{}")  # an empty object is then not searched
    changed = pc.not_equal(plain, mask_strings(plain, masks)).fill_null(False)
    values = [json.loads(text) for text in objects.filter(changed).to_pylist()]
    leaves: list[str] = []
    _map_leaves(values, leaves.append)
    masked = iter(mask_strings(pa.array(leaves, pa.string()), masks).to_pylist())
    texts = [
        json.dumps(value, ensure_ascii=False)
        for value in _map_leaves(values, lambda _: next(masked))
    ]
    return pc.replace_with_mask(objects, changed, pa.array(texts, pa.string()))


def _map_leaves(value: Any, change: Any, key: str = "") -> Any:
    """Each string and whole number is shown with its key, which may be all that tells its sort."""
    if isinstance(value, dict):
        return {
            _map_leaves(name, change): _map_leaves(item, change, name)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_map_leaves(item, change, key) for item in value]
    if type(value) not in (str, int):
        return value
    label = key.replace(_AFTER_KEY, "") + _AFTER_KEY
    masked = change(f"{label}{value}")
    return value if masked in (None, f"{label}{value}") else masked.partition(_AFTER_KEY)[2]
