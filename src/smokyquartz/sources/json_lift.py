"""Lift one string out of each JSON object, straight from UTF-8 to UTF-8.

A parser would make a Python string of it, only for that to be encoded again.
"""

from typing import Any

import numpy as np

from smokyquartz.text.kernel import Bytes, Offsets, inline, intrinsic, kernel

_QUOTE, _BACKSLASH, _COMMA, _COLON, _SPACE, _U, _ZERO = b'"\\,: u0'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"
_STRIDE = 32

_UNESCAPED = np.full(256, -1, np.int64)
_UNESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX = np.full(256, -(2**20), np.int64)  # one bad digit makes the whole number negative
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


@kernel
def lift_strings(
    data: Bytes, starts: Offsets, ends: Offsets, key: Bytes
) -> tuple[Bytes, Offsets, Bytes]:
    """The strings under the quoted `key`, end to end; their offsets; and a JSON array of the
    objects with those strings emptied. It holds 0 for a frame that is left to a parser.
    """
    strings, offsets = np.empty(len(data), np.uint8), np.zeros(len(starts) + 1, np.int64)
    rest = np.empty(len(data) + 2 * len(starts) + 2, np.uint8)
    rest[0], size = _OPEN_ARRAY, int(np.int64(1))  # for a literal 1, `_lift` would compile twice
    for n in range(len(starts)):
        filled, new_size = _lift(data[starts[n] : ends[n]], key, strings, offsets[n], rest, size)
        if filled < 0:
            rest[size], filled, new_size = _ZERO, offsets[n], size + 1
        rest[new_size], offsets[n + 1], size = _COMMA, filled, new_size + 1
    rest[size - 1] = _CLOSE_ARRAY
    return strings, offsets, rest[:size]


@kernel
def _lift(
    frame: Bytes, key: Bytes, strings: Bytes, filled: int, rest: Bytes, size: int
) -> tuple[int, int]:
    """How full `strings` and `rest` are after one frame; -1 unless it is one closed object."""
    i = depth = objects = matches = 0
    wanted = False  # whether the last string was the key
    while i < len(frame):
        byte = rest[size] = frame[i]
        i, size = i + 1, size + 1
        if byte == _QUOTE and wanted:
            i, filled = _unescape(frame, i, strings, filled)
            if filled < 0:
                return -1, 0
            rest[size], size, wanted = _QUOTE, size + 1, False
        elif byte == _QUOTE:
            opened, escaped = i - 1, False
            while i < len(frame) and (escaped or frame[i] != _QUOTE):
                escaped = frame[i] == _BACKSLASH and not escaped
                rest[size], i, size = frame[i], i + 1, size + 1
            if i == len(frame):
                return -1, 0
            rest[size], i, size = _QUOTE, i + 1, size + 1
            wanted = depth == 1 and i - opened == len(key)
            for k in range(len(key)):
                wanted = wanted and frame[opened + k] == key[k]
            matches += wanted
        elif byte > _SPACE and byte != _COLON:
            wanted = False
            objects += depth == 0
            depth += int(byte in (_OPEN_OBJECT, _OPEN_ARRAY))
            depth -= int(byte in (_CLOSE_OBJECT, _CLOSE_ARRAY))
    return (filled, size) if depth == 0 and objects == 1 and matches == 1 else (-1, 0)


@kernel
def _unescape(frame: Bytes, i: int, out: Bytes, size: int) -> tuple[int, int]:
    """Copy the string that starts at `i`. Returns where it ended and `out`'s size, or -1."""
    source, target = frame.ctypes.data, out.ctypes.data
    while i + 1 < len(frame):
        byte, code = frame[_at(i)], -1
        if byte == _QUOTE:
            return i + 1, size
        if byte != _BACKSLASH:
            out[_at(size)], count = byte, 1
            if i + _STRIDE <= len(frame):  # `out` has as much room as the frames have bytes
                count = _copy_plain(source + i, target + size)
            i, size = i + count, size + count
            continue
        if frame[_at(i + 1)] != _U:
            code, i = _UNESCAPED[frame[_at(i + 1)]], i + 2
        elif i + 6 <= len(frame):
            code, i = (
                _hex(frame[_at(i + 2)], frame[_at(i + 3)], frame[_at(i + 4)], frame[_at(i + 5)]),
                i + 6,
            )
        if 0xD800 <= code < 0xDC00 and i + 6 <= len(frame):
            low = _hex(frame[i + 2], frame[i + 3], frame[i + 4], frame[i + 5]) - 0xDC00
            if frame[i] == _BACKSLASH and frame[i + 1] == _U and 0 <= low < 0x400:
                code, i = 0x10000 + ((code - 0xD800) << 10) + low, i + 6
        if code < 0 or 0xD800 <= code < 0xE000:
            break
        # There is room for four bytes: the frame's braces and key were not copied.
        packed, count = _utf8(code)
        for k in range(4):
            out[_at(size + k)] = packed >> 8 * k
        size += count
    return i, -1


@inline
def _at(index: int) -> np.uint64:
    """Spares the check for a negative index."""
    return np.uint64(index)


@inline
def _hex(first: int, second: int, third: int, fourth: int) -> int:
    code: int = 4096 * _HEX[first] + 256 * _HEX[second] + 16 * _HEX[third] + _HEX[fourth]
    return code


@kernel
def _utf8(code: int) -> tuple[int, int]:
    """Its bytes, the first lowest, and how many they are."""
    last, second, third = 0x80 | code & 63, 0x80 | code >> 6 & 63, 0x80 | code >> 12 & 63
    if code < 0x80:
        return code, 1
    if code < 0x800:
        return 0xC0 | code >> 6 | last << 8, 2
    if code < 0x10000:
        return 0xE0 | code >> 12 | second << 8 | last << 16, 3
    return 0xF0 | code >> 18 | third << 8 | second << 16 | last << 24, 4


@intrinsic
def _copy_plain(_: Any, source: Any, target: Any) -> Any:
    """Copy `_STRIDE` bytes between two addresses, and count those before a quote or backslash.

    Written as vector operations, because a compiler makes none of a loop that stops early.
    """
    from llvmlite import ir  # type: ignore[import-untyped]
    from numba import types

    def emit(_context: Any, builder: Any, _signature: Any, addresses: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), _STRIDE)
        read, write = (builder.inttoptr(each, vector.as_pointer()) for each in addresses)
        bytes_ = builder.load(read, align=1)
        builder.store(bytes_, write, align=1)
        found = [builder.icmp_unsigned("==", bytes_, vector([b] * _STRIDE)) for b in b'"\\']
        bits = builder.bitcast(builder.or_(*found), ir.IntType(_STRIDE))
        return builder.zext(builder.cttz(bits, ir.IntType(1)(0)), ir.IntType(64))

    return types.int64(source, target), emit
