"""JSON Lines, JSON arrays (also under a wrapper key), and objects end to end."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from smokyquartz.sources.chat_records import is_message
from smokyquartz.sources.content import Content
from smokyquartz.sources.framing import Ends, Framing, decode, line_ends, slices
from smokyquartz.sources.json_elements import element_ends
from smokyquartz.sources.json_lift import lift_strings
from smokyquartz.sources.records import UNDECODABLE, Record, unreadable
from smokyquartz.sources.streams import BLOCK_BYTES
from smokyquartz.sources.utf8 import all_utf8
from smokyquartz.text.kernel import Offsets

_LENIENT = json.JSONDecoder(strict=False, parse_constant=lambda _: None)  # raw tabs, and NaN
_SURROGATE = re.compile("[\ud800-\udfff]")
_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_NEXT_LINE = re.compile(r"[ \t\r]*\n\s*\S")
_LATER_LINE = re.compile(r"\n\{.*\}\r?\n\{")  # shows JSON Lines whose first line is broken
_FIRST_OBJECT = re.compile(rb'\s*(\[\s*)?(?=\{\s*")')
_MORE_JSON = re.compile(r"\s*(?:,?\s*(?:\ufeff?\{|\Z)|\]\s*(?:\[|\Z))")
_OBJECTS = re.compile(r"\[\s*(?=\{)")


class JsonLines(Framing):
    def __init__(self, start: int) -> None:
        self.start = start

    def find_ends(self, block: bytes) -> Ends:
        return line_ends(block)

    def parse(self, data: bytes, starts: Offsets, ends: Offsets) -> list[Record]:
        return parse_records(data, starts, ends)


class JsonElements(Framing):
    """The elements at one depth: 1 in an array, 2 under a wrapper, 0 for objects end to end."""

    def __init__(self, start: int, level: int) -> None:
        self.start, self._level = start, level
        self._state = np.array([level, 0, 0, 1, 0])

    def find_ends(self, block: bytes) -> Ends:
        return element_ends(np.frombuffer(block, np.uint8), self._level, self._state)

    def parse(self, data: bytes, starts: Offsets, ends: Offsets) -> list[Record]:
        return parse_records(data, starts, ends - bool(self._level))

    def is_cut_short(self, tail: bytes) -> bool:
        return self._state[0] != 0 or tail.strip() not in (b"", b"}")


def opens_with_record(head: bytes) -> bool:
    """Whether a file whose name says nothing is JSON, and not prose that starts like it."""
    if not (opening := _FIRST_OBJECT.match(head)):
        return False
    text = head[opening.end() :].decode("utf-8", "surrogateescape")
    if _LATER_LINE.search(text, 0, 2**16):
        return True
    end, in_array = _value_at(text, 0)[1], bool(opening[1])
    goes_on = _MORE_JSON.match(text, end) if end else len(head) >= BLOCK_BYTES  # past the head
    return bool(goes_on) and (in_array or "\n" not in text[: end or None])


def json_framing(content: Content) -> Framing:
    """Told from the text, since publishers name all of these `.json`."""
    start = content.text_start
    head = content.text_head[start:].decode("utf-8", "surrogateescape")
    opening = len(head) - len(head.lstrip())
    first, end = _value_at(head, opening)
    on_one_line = "\n" not in head[opening:end]
    if on_one_line and (_NEXT_LINE.match(head, end) if end else _LATER_LINE.search(head, 0, 2**16)):
        return JsonLines(start)

    def inside(bracket: int) -> int:
        return start + len(head[: bracket + 1].encode("utf-8", "surrogateescape"))

    if re.match(r'\s*\[\s*[\[{"\]]', head):
        if isinstance(first, list) and first and is_message(first[0]):  # one conversation
            return JsonElements(start, 0)
        return JsonElements(inside(opening), 1)
    is_alone = not head[end:].strip() if end else ".jsonl" not in content.name
    if is_alone and not content.layouts.find_text(first):
        arrays = [array for array in _arrays_of_objects(head) if not is_message(array[1])]
        with_text = [at for at, element in arrays if content.layouts.find_text(element)]
        if with_text or (arrays and ".jsonl" not in content.name):
            return JsonElements(inside(with_text[0] if with_text else arrays[0][0]), 2)
    if re.match(r"\s*\{\s*\n", head) or (
        isinstance(first, dict) and not (is_alone and on_one_line)
    ):
        return JsonElements(start, 0)
    return JsonLines(start)


def _value_at(text: str, start: int) -> tuple[Any, int]:
    """The value and its end, which is 0 if it is broken or runs past the text."""
    try:
        return _LENIENT.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, 0


def _arrays_of_objects(head: str) -> Iterator[tuple[int, Any]]:
    """Among the members of the object that opens `head`: where each starts, and its first."""
    position = 0
    while key := _KEY.match(head, position):
        if array := _OBJECTS.match(head, key.end()):
            yield key.end(), _value_at(head, array.end())[0]
        if not (position := _value_at(head, key.end())[1]):
            return


def parse_records(data: bytes, starts: Offsets, ends: Offsets) -> list[Record]:
    """What `parse_record` gives for each frame, with the longest field left as UTF-8."""
    if len(starts) > 1 and isinstance(first := parse_record(data[starts[0] : ends[0]]), dict):
        lengths = {key: len(value) for key, value in first.items() if isinstance(value, str)}
        with suppress(ValueError):  # only frame by frame can the faulty ones be told
            return _parse_around(max(lengths, key=lengths.__getitem__), data, starts, ends)
    return [parse_record(frame) for frame in slices(data, starts, ends)]


def _parse_around(key: str, data: bytes, starts: Offsets, ends: Offsets) -> list[Record]:
    quoted = np.frombuffer(orjson.dumps(key), np.uint8)
    strings, offsets, rest = lift_strings(np.frombuffer(data, np.uint8), starts, ends, quoted)
    if not all_utf8(strings, offsets):
        raise UnicodeError
    records: list[Any] = orjson.loads(rest.data)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(strings)]
    values = pa.Array.from_buffers(pa.large_binary(), len(starts), buffers).to_pylist()
    for number, (record, value) in enumerate(zip(records, values, strict=True)):
        if type(record) is not dict:
            records[number] = parse_record(data[starts[number] : ends[number]])
        elif value:
            record[key] = value
    return records


def parse_record(frame: bytes) -> Record:
    if frame.isspace():
        return None
    try:
        value = orjson.loads(frame)
    except orjson.JSONDecodeError:
        if (text := decode(frame)) is None:
            return UNDECODABLE
        # Files joined by `cat` have many BOMs, and lines cut from an array have commas.
        if not (text := text.lstrip("\ufeff").strip().strip(",")):
            return None
        try:
            # Half of an emoji, escaped alone, has no UTF-8.
            strict = json.dumps(_LENIENT.decode(text), ensure_ascii=False)
            value = orjson.loads(_SURROGATE.sub("\ufffd", strict))
        except (ValueError, RecursionError):
            return unreadable(f"it is not valid JSON, and starts {text[:20]!r}")
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list) and value and is_message(value[0]):
        return {"messages" if "role" in value[0] else "conversations": value}
    return value if isinstance(value, dict) else unreadable("it is not a JSON object")
