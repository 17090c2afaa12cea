"""JSON Lines and JSON arrays, and the scan that finds an array's elements."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading_support import TEXTS, column, json_lines, read, save, texts

from smokyquartz import QuartzError
from smokyquartz.data.readers.json_files import find_element_ends, parse_json_record
from smokyquartz.data.readers.records import ReadError

RECORDS = [{"n": n, "text": text} for n, text in enumerate(TEXTS)]
LINES = json_lines(RECORDS)
ONE_BY_ONE = [json.dumps(record) for record in RECORDS]
scalars = st.none() | st.integers(0, 9) | st.text('a"[]{},:\\', max_size=4)
plain_values = scalars | st.lists(scalars) | st.dictionaries(st.just("k"), st.lists(scalars))

SAVED = {
    "lines": LINES,
    "bom": b"\xef\xbb\xbf" + LINES,
    "crlf": LINES.replace(b"\n", b"\r\n"),
    "cr": LINES.replace(b"\n", b"\r"),
    "no last newline": LINES.rstrip(),
    "blank lines": b"\n \n" + LINES.replace(b"\n", b"\n\n"),
    "joined files with a bom each": "".join(f"\ufeff{line}\n" for line in ONE_BY_ONE),
    "lines with commas": ",\n".join(ONE_BY_ONE),
    "array": json.dumps(RECORDS),
    "array with bom": "\ufeff\r\n" + json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "array, a record a line": "[\n" + ",\n".join(ONE_BY_ONE) + ",\n]\n",
    "wrapper": json.dumps({"RECORDS": RECORDS}, indent=4),
    "wrapper among others": json.dumps(
        {"名": "[", "columns": [{"name": "n"}], "data": RECORDS, "about": {"a": 1, "b": [2]}},
        ensure_ascii=False,
    ),
    "wrapper, then plain keys": json.dumps({"data": RECORDS, "total": 3, "next": None}),
    "wrapper, then lists": json.dumps({"data": RECORDS, "tags": ["a b", "c"], "size": [3, {}]}),
    "two arrays": json.dumps({"train": RECORDS[:2], "test": RECORDS[2:]}),
    "objects end to end": "".join(ONE_BY_ONE),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
}


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("form", SAVED)
def test_every_way_to_save_gives_the_same_documents(tmp_path, form, name):
    records = read(save(tmp_path / name, SAVED[form]))
    assert column(records, "text") == TEXTS
    assert column(records, "meta") == ['{"n":0}', '{"n":1}', '{"n":2}']


def test_row_is_the_line_in_json_lines_and_the_place_in_an_array(tmp_path):
    lines = read(save(tmp_path / "a.json", SAVED["blank lines"]))
    assert column(lines, "id") == ["s/a.json:3", "s/a.json:5", "s/a.json:7"]
    assert column(read(save(tmp_path / "a.json", SAVED["array with bom"])), "row") == [1, 2, 3]


@given(st.dictionaries(st.sampled_from("abc"), plain_values), st.integers(0, 3), st.booleans())
def test_a_wrappers_other_keys_never_change_its_records(tmp_path_factory, others, place, indent):
    items = list(others.items())
    wrapper = dict([*items[:place], ("data", RECORDS), *items[place:]])
    path = tmp_path_factory.getbasetemp() / "wrapper.json"
    assert texts(save(path, json.dumps(wrapper, indent=indent or None))) == TEXTS


def test_a_record_after_a_long_wrapper_is_not_dropped(tmp_path, small_shards):
    with pytest.raises(QuartzError, match="damaged after row 60"):
        read(save(tmp_path / "a.json", json.dumps({"data": RECORDS * 20}) + ONE_BY_ONE[0]))


def test_one_record_with_an_array_inside_is_no_wrapper(tmp_path):
    record = {"comments": [{"text": "me too"}], "text": "the post"}
    assert texts(save(tmp_path / "a.json", json.dumps(record, indent=1))) == ["the post"]


@pytest.mark.parametrize("first", ['{"replies": [{"text": "cut', '["a header"]', "A title"])
def test_a_broken_first_line_does_not_hide_json_lines(tmp_path, first):
    assert texts(save(tmp_path / "a.json", first.encode() + b"\n" + LINES)) == ["", *TEXTS]


def test_an_array_of_strings(tmp_path):
    assert texts(save(tmp_path / "a.json", json.dumps(TEXTS))) == TEXTS


def test_a_lone_surrogate_is_repaired_and_a_broken_line_is_listed(tmp_path):
    lines = b'{"text": "a\\ud83d"}\n{"text": "cut\n{"text": "raw\ttab", "x": NaN}\n[1]\n'
    records = read(save(tmp_path / "a.jsonl", LINES + lines))
    assert column(records, "text") == [*TEXTS, "a\ufffd", "", "raw\ttab", ""]
    assert column(records, "fault")[3:] == [None, "unreadable", None, "unreadable"]


def test_only_a_newline_ends_a_line(tmp_path):
    assert (
        texts(save(tmp_path / "a.jsonl", json_lines(["甲\u2029乙\x85丙"] * 2)))
        == ["甲\u2029乙\x85丙"] * 2
    )


def test_a_field_may_be_null_for_long_and_then_a_string(tmp_path):
    rows = b'{"text": "a", "url": null}\n' * 50_000 + b'{"text": "b", "url": "http://b"}\n'
    assert column(read(save(tmp_path / "a.jsonl", rows)), "url") == [None] * 50_000 + ["http://b"]


@pytest.mark.parametrize("form", ["array", "wrapper", "indented objects"])
def test_a_file_that_ends_early_stops(tmp_path, form):
    cut = SAVED[form][: SAVED[form].rindex("emoji")]
    with pytest.raises(QuartzError, match=r"a\.json is damaged after row 2"):
        read(save(tmp_path / "a.json", cut))


awkward = st.text(st.sampled_from('"\\/{}[],: \n\tu0aé中🙂'), max_size=8) | st.text(max_size=5)
values = st.recursive(
    st.none() | st.integers(-9, 9) | awkward,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("text") | awkward, inner),
    max_leaves=5,
)
objects = st.dictionaries(st.just("text") | awkward, values, max_size=3)


@st.composite
def frames(draw):
    """An object, often with a piece cut out or put in."""
    frame = json.dumps(draw(objects) | {"text": draw(awkward)}, ensure_ascii=draw(st.booleans()))
    data = frame.encode()
    at = draw(st.integers(0, len(data)))
    extra = [b"", b'"', b"\\", b"}", b"\xff", b"\\ud83d", b"\\u00", b',"text":"b"', b"},{"]
    damaged = data[:at] + draw(st.sampled_from(extra)) + data[at + draw(st.integers(0, 2)) :]
    return draw(st.sampled_from([data, data, damaged]))


@given(frames())
def test_a_frame_gives_what_the_json_module_gives_and_never_raises(frame):
    record = parse_json_record(frame)
    try:
        expected = json.loads(frame.decode())
        json.dumps(expected, ensure_ascii=False).encode()  # a lone surrogate would be repaired
    except ValueError:
        assert record is None or isinstance(record, dict | ReadError)
    else:
        assert record == expected


@given(st.lists(values, max_size=5), st.sampled_from([None, 1]), st.integers(1, 9))
def test_find_element_ends_divide_an_array_whatever_the_blocks(elements, indent, block):
    data = json.dumps(elements, indent=indent, ensure_ascii=False).encode()[1:]
    state, parsed, start = np.array([1, 0, 0, 1, 0]), [], 0
    for at in range(0, len(data), block):
        ends, is_element = find_element_ends(
            np.frombuffer(data[at : at + block], np.uint8), 1, state
        )
        for end, counts in zip(ends + at, is_element, strict=True):
            parsed += [json.loads(data[start : end - 1])] if counts else []
            start = end
    assert parsed == elements
    assert state[0] == 0
