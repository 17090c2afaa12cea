"""Whatever an endpoint replies or a file of labels holds, there is an answer or a clear error."""

import io
import json
from contextlib import suppress

import httpx
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from smokyquartz import QuartzError
from smokyquartz.api.labelling import _summarize
from smokyquartz.data.labelling.endpoint import EndpointTeacher, _parse_url
from smokyquartz.data.labelling.labels import Document, LabelFile
from smokyquartz.data.labelling.rubric import Rubric

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.just("text"), SCALARS)


def objects(**fields):
    return st.fixed_dictionaries({name: value | VALUES for name, value in fields.items()})


MESSAGES = objects(content=st.just("Score: 2") | st.lists(objects(text=st.just("1"))))
REPLIES = objects(
    choices=st.lists(objects(message=MESSAGES), max_size=1),
    usage=objects(prompt_tokens=VALUES),
    error=objects(code=st.just("unsupported_value"), param=st.just("temperature")),
)
LINES = objects(
    teacher_digest=st.just("a"), teacher=VALUES, text=st.text(), score=st.integers(0, 3)
).flatmap(lambda line: objects(language=VALUES, problem=VALUES).map(line.__or__))
SCORED = {"choices": [{"message": {"content": "Score: 2"}}]}


@pytest.fixture(scope="module")
def teacher():
    """Its requests reach no socket: each test gives it a transport."""
    return EndpointTeacher("http://127.0.0.1/v1", "judge", Rubric("Grade it.", 0, 3), "", {}, 1)


@given(st.sampled_from([200, 400]), REPLIES.map(json.dumps) | st.text())
@example(200, json.dumps(SCORED | {"usage": {"prompt_tokens": 2**70}}))
@example(200, json.dumps(SCORED | {"usage": {"prompt_tokens": float("inf")}}))
@example(200, "[" * 100_000)
def test_any_reply_gives_an_answer_that_can_be_stored(teacher, status, body):
    transport = httpx.MockTransport(lambda _: httpx.Response(status, text=body))
    teacher._client = httpx.Client(transport=transport, trust_env=False)
    answer, file = teacher._ask("A text."), io.BytesIO()
    assert (answer.score is None) == bool(answer.problem)
    LabelFile("labels.jsonl", file, teacher).add(Document("a:1", "en", "A text."), answer)
    assert LabelFile("labels.jsonl", file, teacher).rows["A text."]["score"] == answer.score


@given(LINES)
@example({"teacher_digest": "a", "teacher": "b", "text": "c", "score": 1, "language": ["en"]})
def test_any_line_of_labels_is_counted_or_refused(teacher, line):
    teacher.digest, file = "a", io.BytesIO(json.dumps(line).encode() + b"\n")
    with suppress(QuartzError):
        rows = LabelFile("labels.jsonl", file, teacher).rows
        summary = _summarize("labels.jsonl", "judge", rows.values(), [])
        assert summary.scored + sum(summary.unscored.values()) == len(rows)


@pytest.mark.parametrize("host", ["", "xn--", "a..b", "a" * 70, "a:65536", "a:x", "a\0"])
def test_a_malformed_address_is_refused_when_it_is_parsed(host):
    with pytest.raises(QuartzError, match="not a URL"):
        _parse_url(f"http://{host}/v1")
