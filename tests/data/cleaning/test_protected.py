"""Code, formulas and tables: how they are found, and that edits and prose signals pass them by."""

import time

import numpy as np
import pyarrow as pa
import pytest
from cleaning_samples import ARTICLE, ESSAY, POEM, RECIPE
from hypothesis import given, settings
from hypothesis import strategies as st

from smokyquartz.core.text.kernel import view_strings
from smokyquartz.core.text.spans import Spans, read_spans, to_arrow
from smokyquartz.data.cleaning.edit_buffer import EditBuffer, TextPatch
from smokyquartz.data.cleaning.protected import CODE, FORMULA, INLINE_CODE, TABLE, find_protected

TABLE_ROWS = "\n".join(f"| {1990 + n} | {n * 7919} | {n * 1.5} |" for n in range(12))
MARKDOWN_TABLE = f"| Year | Tonnes | Depth |\n| --- | --- | --- |\n{TABLE_ROWS}"


def found(*strings):
    texts = view_strings(pa.array(strings))
    protected = find_protected(texts)
    parts = to_arrow(*read_spans(texts, protected.spans)).to_pylist()
    return list(zip(protected.kinds.tolist(), parts, strict=True))


@pytest.mark.parametrize(
    ("kind", "block"),
    [
        (CODE, "```sh\necho $HOME\n\nThis costs $x.\n```"),
        (CODE, "````md\n```\ninner\n```\n````"),
        (CODE, "~~~\nplain words\n~~~"),
        (CODE, "> ```\n> quoted\n> ```"),
        (CODE, "def mean(xs):\n    '''Average.'''\n\n    return sum(xs) / len(xs)"),
        (CODE, "int main() {\n  return 0;\n}"),
        (CODE, "docker pull redis:7.2\nredis-cli ping\nls -la"),
        (CODE, "    print df[[cols]]"),
        (CODE, "\\begin{verbatim}\nsome words.\n\\end{verbatim}"),
        (FORMULA, "$$\nE^2\n$$"),
        (FORMULA, "\\begin{align*}\nA &\\le B.\n\\end{align*}"),
        (TABLE, MARKDOWN_TABLE),
        (TABLE, "Name | Use\n--- | ---\nOar | Rowing"),
        (TABLE, "Port\tShips\nKelby\t4\nSaltby\t9"),
        (TABLE, "北京 2189 1.5%\n上海 2487 0.8%\n杭州 1220 2.1%"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_block_is_found_whole(kind, block):
    assert found(f"Look at this.\n{block}\nThat is all.") == [(kind, block)]


@pytest.mark.parametrize(
    ("kind", "span"),
    [
        *((INLINE_CODE, code) for code in ("`a[[1]]`", "``a ` b``")),
        *((FORMULA, tex) for tex in ("$x$", "$2^n$", r"$ \alpha $", r"\(a + b\)", r"\[a\]")),
        *((FORMULA, tex) for tex in (r"\frac{a}{b_{1}}", r"{\displaystyle x^{2}}")),
    ],
)
def test_a_span_within_a_line_is_found(kind, span):
    assert found(f"We use {span} here.", f"其中{span}是常数。") == [(kind, span)] * 2


@pytest.mark.parametrize(
    "text",
    [
        *(ARTICLE, ESSAY, POEM, RECIPE),
        "It costs $5, or $10 with tea, US$20 in all, and 15$ more.",
        "It`s fine, don`t worry, said `one' to `another'.",
        "~~~~~~~~\nA chapter.\n~~~~~~~~",
        "```\nA fence with no language that never closes.",
        "Home | News | Sport\nAbout | Contact",
        "    An indented paragraph, which is\n    prose (as most are) all the same.",
        "April 25, 2022\nMay 3, 2022\nJune 9, 2022\nComments(48)",
    ],
    ids=lambda text: text[:12],
)
def test_prose_is_not_protected(text):
    assert found(text) == []


def test_a_span_ends_with_its_text():
    assert found("Open $$x^2", "y^2$$ and ```", "```py\ncut off") == [(CODE, "```py\ncut off")]


@pytest.mark.parametrize(
    "piece",
    ["`` ` ", "$", "$a ", "\\(", "\\[\n", "\\a{", "{\\a", "\\begin{align}", "```a\n", "|\n"],
)
def test_unclosed_delimiters_take_linear_time(piece):
    found("`x`")  # compiles the kernel
    started = time.process_time()
    find_protected(view_strings(pa.array([piece * (1_000_000 // len(piece))])))
    assert time.process_time() - started < 5


PIECES = [*"`$\\{}|\n\t 河a1", "```\n", "$$", "x = 1\n", "\\(", "\\)", "\\b{", "| --- |\n", "&amp;"]


@settings(deadline=None, derandomize=True, max_examples=300)
@given(
    st.lists(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), min_size=1, max_size=3)
)
def test_spans_are_disjoint_and_move_with_edits(strings):
    buffer = EditBuffer(pa.array(strings), [])
    (rows, starts, ends), offsets = buffer.protected.spans, buffer.texts.offsets
    assert (starts < ends).all()
    assert (ends[:-1] <= starts[1:]).all()
    assert (offsets[rows] <= starts).all()
    assert (ends <= offsets[rows + 1]).all()
    before = to_arrow(*read_spans(buffer.texts, buffer.protected.spans))
    before.validate(full=True)
    at = np.flatnonzero(np.isin(buffer.texts.data, list(b"a ")))
    letters = Spans(np.searchsorted(offsets, at, "right") - 1, at, at + 1)
    buffer.apply("edit", TextPatch(letters, "longer").where(buffer.protected.kind_of(letters) == 0))
    assert to_arrow(*read_spans(buffer.texts, buffer.protected.spans)) == before


@pytest.mark.parametrize("kind", ["web", "news", "wiki", "paper", "qa", "book"])
def test_no_prose_edit_reaches_into_a_span(clean, kind):
    text = (
        f"{ARTICLE}\n```python\n'''Doc.'''\ndf[[cols]]  # a&amp;b [edit]\nLog in\nShare this\n"
        f"Follow us on Twitter.\n```\nUse `x[[i]]` or $f(a).[2]$.\n| Home | Search |\n| --- | --- |"
    )
    result = clean(text, kind=kind)
    assert (result.rule, result.text) == (None, text)


def test_a_cut_beside_a_block_takes_none_of_it(clean):
    block = "```\nPrint\nSign in\n```"
    assert clean(f"{ARTICLE}\nShare this\n{block}\nBack to top").text == f"{ARTICLE}\n{block}"
    assert clean(f"Share this\n{block}\nBack to top\n{ARTICLE}").text == f"{block}\n{ARTICLE}"


@pytest.mark.parametrize(
    ("text", "language"),
    [
        (f"Table 2. Fish landed at Kelby\n{MARKDOWN_TABLE}", "en"),
        (f"表二：历年的渔获量和港口水深\n{MARKDOWN_TABLE}", "zh"),
        (
            "We remove the square term with a change of variable, and then solve for the root.\n"
            + "\n".join(rf"$$x_{{{n}}}=\frac{{t^{{{n}}}}}{{3}}$$" for n in range(9)),
            "en",
        ),
        (
            "先拉取镜像，再启动容器，不用了就删掉：\n"
            + "\n".join(f"docker run --name cache{n} -p 637{n}:6379 redis" for n in range(9)),
            "zh",
        ),
    ],
    ids=["table", "Chinese table", "formulas", "commands"],
)
def test_a_text_is_judged_by_its_prose(clean, text, language):
    result = clean(text)
    assert (result.rule, result.text, result.characters) == (None, text, len(text))
    assert result.protected > 0.5
    assert result.language in (language, "und")
    assert (result.han > 0.5) == (language == "zh")


def test_a_span_hides_neither_spam_nor_a_lack_of_prose(clean):
    spam = f"{ESSAY[:60]}\n```\n澳门赌场百家乐，注册送彩金，真人娱乐天天返水。\n```"
    assert [result.rule for result in clean(spam, TABLE_ROWS)] == ["spam", "digits"]


def test_a_preset_measures_the_whole_text(clean):
    assert clean(f"{ARTICLE}\n{MARKDOWN_TABLE * 3}", preset="gopher").rule
