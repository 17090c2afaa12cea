"""Look up the fields of a record, nested ones too, and fill text templates from them."""

import re
from functools import lru_cache
from typing import Any

import orjson

from smokyquartz.core.store.facts import Json

FieldPath = tuple[str, ...]
RecordKeys = tuple[str, ...]

_PLACEHOLDER = re.compile(r"\{([^{}\n]+)\}")
_BRACKET = "⟦".encode()
_THOUSANDS = re.compile(r"(?<=\d)[,.'\s](?=\d{3}(?!\d| ?[万萬千亿kKwWM]|[eE]\+?\d))")  # 1.200
_COUNT = re.compile(r"(-?\d[\d,]{0,18}(?:\.\d+)?(?:[eE]\+?\d\d?)?) ?([万萬千亿kKwWM]?)(?![a-zA-Z])")
_SCALES = {
    "": 1,
    "k": 10**3,
    "千": 10**3,
    "w": 10**4,
    "万": 10**4,
    "萬": 10**4,
    "m": 10**6,
    "亿": 10**8,
}


def template_fields(text: str) -> list[str]:
    """Return the field names in a setting, which is either a template or a single name."""
    return _PLACEHOLDER.findall(text) or [text]


def resolve_field(name: str, keys: RecordKeys) -> FieldPath | None:
    """Turn a dotted field name into a path in records that have `keys`, or return None.

    The top-level key matches whatever its case and surrounding whitespace, and with spaces for `_`.
    """
    spellings = _key_spellings(keys)
    for first, *deeper in ([name], name.split(".")):
        if key := spellings.get(first) or spellings.get(first.strip().lower()):
            return key, *deeper
    return None


def resolve_alternatives(names: str, keys: RecordKeys) -> FieldPath | None:
    """Resolve the first of several names, separated by `|`, that records with `keys` have."""
    paths = (resolve_field(name, keys) for name in names.split("|") if name)
    return next(filter(None, paths), None)


def get_field(value: Any, path: FieldPath) -> Any:
    """Return the value at `path`, or None if there is none.

    A step can enter JSON that is stored in a string. A step that is not an index applies to every
    item of a list.
    """
    for step in path:
        if not isinstance(value, dict):
            value = parse_nested_json(value)
        if isinstance(value, dict):
            value = value.get(step)
        elif not isinstance(value, list):
            return None
        elif step.isdecimal():
            value = value[int(step)] if int(step) < len(value) else None
        else:
            value = [v for item in value if (v := get_field(item, (step,))) is not None] or None
    return value


def remove_field(value: Any, path: FieldPath) -> None:
    """Delete the value at `path` in place, following the same steps as `get_field`."""
    step, deeper = path[0], path[1:]
    if isinstance(value, list):
        items = value[int(step) : int(step) + 1] if step.isdecimal() else value
        for item in items if deeper or not step.isdecimal() else ():
            remove_field(item, deeper if step.isdecimal() else path)
    elif isinstance(value, dict) and step in value:
        if deeper:
            value[step] = parse_nested_json(value[step])
            remove_field(value[step], deeper)
        else:
            del value[step]


def object_keys(value: Any) -> RecordKeys:
    """Return the keys of an object, which may be stored as a JSON string."""
    value = parse_nested_json(value)
    return tuple(value) if isinstance(value, dict) else ()


def parse_nested_json(value: Any) -> Any:
    """Parse a string that holds a JSON object or array. Return any other value unchanged."""
    if isinstance(value, str | bytes) and value[:1] in ("{", "[", b"{", b"["):
        try:
            return orjson.loads(value)
        except orjson.JSONDecodeError:
            pass
    return value


def as_utf8(value: Any) -> bytes:
    """Convert a value to UTF-8 text. Each item of a list or an object gets its own line."""
    if isinstance(value, str):
        return value.encode("utf-8", "surrogatepass")  # a lone surrogate fails validation later
    if isinstance(value, bytes):
        return value
    if isinstance(value, dict | list):
        parts = map(as_utf8, value.values() if isinstance(value, dict) else value)
        return b"\n".join(filter(None, parts))
    return b"" if value is None else str(value).encode()


def long_text_fields(record: Json, min_bytes: int) -> list[str]:
    """List the dotted names of the fields that hold `min_bytes` of text, summed over any lists."""
    sizes: dict[str, int] = {}
    _add_text_sizes(record, "", min_bytes // 3, sizes)  # a Han character has three bytes
    return [name for name, size in sizes.items() if size >= min_bytes]


def _add_text_sizes(fields: Json, prefix: str, min_length: int, sizes: dict[str, int]) -> None:
    """Add up the bytes of text in each field, passing over strings shorter than `min_length`."""
    for key, value in fields.items():
        kind = type(value)
        if kind is str or kind is bytes:
            if len(value) < min_length:
                continue
            value = parse_nested_json(value)
            kind = type(value)
        if kind is dict:
            _add_text_sizes(value, f"{prefix}{key}.", min_length, sizes)
        elif kind is list:
            for item in value if value and type(value[0]) not in (int, float) else ():
                _add_text_sizes({key: item}, prefix, 0, sizes)
        elif kind is str or kind is bytes:
            text, name = as_utf8(value), f"{prefix}{key}"
            if b" " in text or not text.isascii():  # not an id, a hash or a URL
                sizes[name] = sizes.get(name, 0) + len(text)


def parse_count(value: Any) -> int | None:
    """Parse a count such as 15, 15.0, "1 500", "赞同 15" or "1.2 万", or return None."""
    if type(value) is int and abs(value) < 2**63:
        return value
    text = as_utf8(value).decode("utf-8", "replace")
    match = _COUNT.search(text if type(value) is float else _THOUSANDS.sub("", text))
    if not match or text == "#DIV/0!":  # the one error of a spreadsheet that has a digit
        return None
    count = round(float(match[1].replace(",", "")) * _SCALES[match[2].lower()])
    return max(-(2**62), min(count, 2**62))


class TextTemplate:
    """Builds a document's text from records with given keys, following a `text` setting."""

    def __init__(
        self, text: str, keys: RecordKeys, titled: bool, separator: str | None = None
    ) -> None:
        self._separator = separator and re.compile(separator.encode())  # becomes a blank line
        self._is_conversation = text.startswith("⟦")
        self._titled = titled  # the first line is a title, which the next field may repeat
        paths = {name: resolve_field(name, keys) for name in template_fields(text)}
        self._paths = [path for path in paths.values() if path]
        self._is_one_field = text in paths
        only_path = None if separator else paths.get(text)
        self.only_key = only_path[0] if only_path and len(only_path) == 1 else None
        # Each line is kept as its literal pieces and the field paths between them.
        lines = [_PLACEHOLDER.split(line) for line in text.split("\n")]
        self._lines = [
            ([piece.encode() for piece in line[::2]], [paths[name] for name in line[1::2]])
            for line in lines
        ]

    def pop_text(self, record: Json, unused: list[str]) -> bytes | None:
        """Render the text, and remove the fields that it came from. It uses all that it removes."""
        if self.only_key and type(record[self.only_key]) in (str, bytes):  # as nearly all are
            return as_utf8(record.pop(self.only_key))
        if (text := self.render(record)) is not None:
            for path in self._paths:
                remove_field(record, path)
        return text

    def render(self, record: Json) -> bytes | None:
        """Fill the template, or return None if the record has none of its fields.

        A line whose fields are all empty is left out.
        """
        if self._is_one_field:
            path = self._paths[0] if self._paths else ()
            value = get_field(record, path)
            is_text = isinstance(value, str | bytes) or (isinstance(value, list) and len(path) > 1)
            if is_text and self._separator:
                return self._separator.sub(b"\n\n", as_utf8(value)).strip()
            return as_utf8(value) if is_text else None
        lines: list[bytes] = []
        has_field = False
        for literals, paths in self._lines:
            values = [path and get_field(record, path) for path in paths]
            has_field = has_field or values.count(None) < len(values)
            texts = [as_utf8(value) for value in values]
            if self._is_conversation:  # doubled, so that a field cannot forge a turn
                texts = [text.replace(_BRACKET, _BRACKET * 2) for text in texts]
            if any(text and not text.isspace() for text in texts):
                pieces = (piece for pair in zip(texts, literals[1:], strict=True) for piece in pair)
                lines.append(b"".join([literals[0], *pieces]))
            elif not paths and (literals[0] or (lines and lines[-1])):
                lines.append(literals[0])
        if self._titled and lines[1:] and lines[1].partition(b"\n")[0].strip() == lines[0].strip():
            del lines[0]
        return b"\n".join(lines).rstrip(b"\n") if has_field else None


@lru_cache(1)  # every field of every layout is looked for in the same keys
def _key_spellings(keys: RecordKeys) -> dict[str, str]:
    folded = {str(key).strip().lower(): key for key in keys}
    joined = {name.replace(" ", "_"): key for name, key in folded.items()}
    return joined | folded | {key: key for key in keys}
