"""Read JSON Lines, JSON arrays (also under a wrapper key), and concatenated JSON objects."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from smokyquartz.core.text.kernel import Offsets, UInt8Array, kernel
from smokyquartz.data.readers.chat import is_message
from smokyquartz.data.readers.records import UNDECODABLE, RawRecord, unreadable
from smokyquartz.data.readers.streams import (
    BLOCK_BYTES,
    FrameEnds,
    Framing,
    InputFile,
    decode_text,
    find_line_ends,
    slice_frames,
)

_QUOTE, _BACKSLASH, _COMMA, _SPACE = b'"\\, '
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"
_UNDECIDED = 2  # whether an array holds records, before its first element

_LENIENT = json.JSONDecoder(strict=False, parse_constant=lambda _: None)  # raw tabs, and NaN
_SURROGATE = re.compile("[\ud800-\udfff]")
_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_NEXT_LINE = re.compile(r"[ \t\r]*\n\s*\S")
_LATER_LINE = re.compile(r"\n\{.*\}\r?\n\{")  # shows JSON Lines whose first line is broken
_FIRST_OBJECT = re.compile(rb'\s*(\[\s*)?(?=\{\s*")')
_MORE_JSON = re.compile(r"\s*(?:,?\s*(?:\ufeff?\{|\Z)|\]\s*(?:\[|\Z))")
_OBJECTS = re.compile(r"\[\s*(?=\{)")


class JsonLinesFraming(Framing):
    """Reads one JSON value from each line."""

    def __init__(self, start: int) -> None:
        self.start = start

    def find_ends(self, block: bytes) -> FrameEnds:
        return find_line_ends(block)

    def parse(self, data: bytes, starts: Offsets, ends: Offsets) -> list[RawRecord]:
        return [parse_json_record(frame) for frame in slice_frames(data, starts, ends)]


class JsonElementsFraming(Framing):
    """Reads the JSON values at one nesting depth.

    `level` is 1 for an array, 2 for an array under a wrapper key, and 0 for concatenated objects.
    """

    def __init__(self, start: int, level: int) -> None:
        self.start, self._level = start, level
        self._state = np.array([level, 0, 0, 1, 0])

    def find_ends(self, block: bytes) -> FrameEnds:
        return find_element_ends(np.frombuffer(block, np.uint8), self._level, self._state)

    def parse(self, data: bytes, starts: Offsets, ends: Offsets) -> list[RawRecord]:
        # Inside an array, a frame ends with the comma or bracket that follows its element.
        frames = slice_frames(data, starts, ends - bool(self._level))
        return [parse_json_record(frame) for frame in frames]

    def can_restart(self, block: bytes, ends: Offsets) -> NDArray[np.bool_]:
        # A new instance starts inside an array, and a closing bracket has left it.
        last_bytes: UInt8Array = np.frombuffer(block, np.uint8)[ends - 1]
        return np.equal(last_bytes, _COMMA if self._level else _CLOSE_OBJECT)

    def is_truncated(self, tail: bytes) -> bool:
        if self._level == 2 and tail.strip():  # the wrapper's last keys, and its closing brace
            return self._state[0] != 0 or not isinstance(parse_json_record(b'{"":0' + tail), dict)
        return self._state[0] != 0 or tail.strip() not in (b"", b"}")


def looks_like_json(head: bytes) -> bool:
    """Tell whether a file with no telling suffix is JSON, and not prose that starts like JSON."""
    if not (opening := _FIRST_OBJECT.match(head)):
        return False
    text = head[opening.end() :].decode("utf-8", "surrogateescape")
    if _LATER_LINE.search(text, 0, 2**16):
        return True
    end, in_array = _value_at(text, 0)[1], bool(opening[1])
    # A first value with no end may simply be longer than the head.
    continues = _MORE_JSON.match(text, end) if end else len(head) >= BLOCK_BYTES
    return bool(continues) and (in_array or "\n" not in text[: end or None])


def detect_json_framing(input_file: InputFile) -> Framing:
    """Choose the framing from the file's first block, since publishers call every form `.json`."""
    start = input_file.text_start
    head = input_file.text_head[start:].decode("utf-8", "surrogateescape")
    value_start = len(head) - len(head.lstrip())
    first, end = _value_at(head, value_start)
    on_one_line = "\n" not in head[value_start:end]
    if on_one_line and (_NEXT_LINE.match(head, end) if end else _LATER_LINE.search(head, 0, 2**16)):
        return JsonLinesFraming(start)

    def offset_after(bracket: int) -> int:
        return start + len(head[: bracket + 1].encode("utf-8", "surrogateescape"))

    if re.match(r'\s*\[\s*[\[{"\]]', head):
        if isinstance(first, list) and first and is_message(first[0]):  # one conversation
            return JsonElementsFraming(start, 0)
        return JsonElementsFraming(offset_after(value_start), 1)
    is_alone = not head[end:].strip() if end else ".jsonl" not in input_file.name
    if is_alone and not input_file.matcher.has_text(first):
        arrays = [array for array in _arrays_of_objects(head) if not is_message(array[1])]
        with_text = [offset for offset, element in arrays if input_file.matcher.has_text(element)]
        if with_text or (arrays and ".jsonl" not in input_file.name):
            return JsonElementsFraming(offset_after(with_text[0] if with_text else arrays[0][0]), 2)
    if re.match(r"\s*\{\s*\n", head) or (
        isinstance(first, dict) and not (is_alone and on_one_line)
    ):
        return JsonElementsFraming(start, 0)
    return JsonLinesFraming(start)


def parse_json_record(frame: bytes) -> RawRecord:
    """Parse one frame with orjson, and fall back on a lenient parser that repairs common defects.

    A bare string becomes a text record, and a bare list of messages a chat record.
    """
    if frame.isspace():
        return None
    try:
        value = orjson.loads(frame)
    except orjson.JSONDecodeError:
        if (text := decode_text(frame)) is None:
            return UNDECODABLE
        # Files joined by `cat` have many BOMs, and lines cut from an array have commas.
        if not (text := text.lstrip("\ufeff").strip().strip(",")):
            return None
        try:
            # A lone surrogate escape, such as half of an emoji, cannot be encoded as UTF-8.
            strict = json.dumps(_LENIENT.decode(text), ensure_ascii=False)
            value = orjson.loads(_SURROGATE.sub("\ufffd", strict))
        except (ValueError, RecursionError):
            return unreadable(f"it is not valid JSON, and starts {text[:20]!r}")
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list) and value and is_message(value[0]):
        return {"messages" if "role" in value[0] else "conversations": value}
    return value if isinstance(value, dict) else unreadable("it is not a JSON object")


@kernel
def find_element_ends(
    data: UInt8Array, level: int, state: Offsets
) -> tuple[Offsets, NDArray[np.bool_]]:
    """Find where the elements at depth `level` end, without parsing them.

    A frame ends after the comma or bracket that follows its element, or at level 0 with its object.
    The second array tells which frames hold an element. `state` carries the scan from block to
    block.
    """
    depth, in_string, escaped, in_array, has_value = state
    ends, is_element = np.empty(len(data), np.int64), np.empty(len(data), np.bool_)
    count = 0
    for i in range(len(data)):
        byte = data[i]
        if in_string:
            if escaped:
                escaped = 0
            elif byte == _BACKSLASH:
                escaped = 1
            elif byte == _QUOTE:
                in_string = 0
        elif byte > _SPACE:
            opens = byte in (_OPEN_OBJECT, _OPEN_ARRAY)
            closes = byte in (_CLOSE_OBJECT, _CLOSE_ARRAY)
            if opens and depth == level - 1:
                in_array = 0 if byte == _OPEN_OBJECT else 1 if level == 1 else _UNDECIDED
                has_value = 0
                ends_frame = True
            else:
                if in_array == _UNDECIDED:  # in a wrapper, a list of tags or numbers is no records
                    in_array = int(byte == _OPEN_OBJECT)
                ends_frame = depth == level and (closes or byte == _COMMA)
                ends_frame |= level == 0 and depth == 1 and closes
                has_value |= not ends_frame
            if ends_frame:
                ends[count], is_element[count] = i + 1, in_array == 1 and has_value
                count, has_value = count + 1, 0
            depth += int(opens) - int(closes)
            in_string = byte == _QUOTE
    state[0], state[1], state[2], state[3], state[4] = (
        depth,
        in_string,
        escaped,
        in_array,
        has_value,
    )
    return ends[:count], is_element[:count]


def _value_at(text: str, start: int) -> tuple[Any, int]:
    """Parse the JSON value at `start`, and return it with its end offset.

    The offset is 0 if the value is invalid or runs past the end of `text`.
    """
    try:
        return _LENIENT.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, 0


def _arrays_of_objects(head: str) -> Iterator[tuple[int, Any]]:
    """Yield the offset and first element of each array of objects in the top-level object."""
    position = 0
    while key := _KEY.match(head, position):
        if array := _OBJECTS.match(head, key.end()):
            yield key.end(), _value_at(head, array.end())[0]
        if not (position := _value_at(head, key.end())[1]):
            return
