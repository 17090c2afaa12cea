import random
import sys

import numpy as np
import pytest

from smokyquartz.data.extraction import extractor
from smokyquartz.data.extraction.extractor import (
    PageTooComplexError,
    convert_fragment,
    extract_page,
    read_page,
)
from smokyquartz.data.extraction.model import load_model

RIVER = [
    "The river gauge at the old mill has been read every morning since the flood, and the notes "
    "are kept in a ledger that anyone in the village may borrow.",
    "We take the mean of the last seven readings, and add a tenth for each day of rain that the "
    "forecast promises. That has been close enough for six winters.",
    "It is not perfect, but it has given us enough warning to move the sheep off the low meadow "
    "each time, and that is all we ask of it.",
]
GARDEN = [
    "学校后面的小菜园是去年春天开出来的，每个班分到一小块地，浇水和记录都由学生自己来做。",
    "到了秋天，各班把收下来的菜送到食堂，大家一起吃了一顿。明年我们打算再多种几样。",
]
MENU = "".join(f'<li><a href="/{name}">{name}</a></li>' for name in ("Home", "News", "Contact"))


def paragraphs(texts):
    return "".join(f"<p>{text}</p>" for text in texts)


def page(title, body):
    return (
        f"<html><head><title>{title} | The Mill</title></head><body><nav><ul>{MENU}</ul></nav>"
        f'{body}<footer><p>Copyright 2024 The Mill. All rights reserved.</p><a href="/p">Privacy'
        "</a></footer></body></html>"
    )


def test_an_article_keeps_its_headline_code_and_table_and_loses_the_menus():
    body = (
        f"<article><h1>Reading the river</h1>{paragraphs(RIVER[:2])}<figure><pre>f(\n  x)</pre>"
        "</figure><table><tr><th>Month<th>Level<tr><td>May<td>214</table>"
        f"{paragraphs(RIVER[2:])}</article>"
    )
    html = page("Reading the river", body)
    extraction = extract_page(html)
    assert extraction.main_text == convert_fragment(body)
    assert extraction.text == convert_fragment(html)
    assert len(extraction.cuts) == 2


def test_the_headline_is_a_heading_whatever_its_tag():
    html = page("学校的小菜园", f'<div class="t">学校的小菜园</div><div>{paragraphs(GARDEN)}</div>')
    assert extract_page(html).main_text == "\n\n".join(["# 学校的小菜园", *GARDEN])


def test_a_forum_keeps_its_question_and_answers():
    posts = "".join(
        f'<div class="post"><div class="author"><a href="/u/{i}">user{i}</a></div>'
        f'<div class="post-body"><p>{text}</p></div><a href="/reply">Reply</a></div>'
        for i, text in enumerate(RIVER)
    )
    html = page("How high is it?", f'<h1>How high is it?</h1><div class="thread">{posts}</div>')
    text = extract_page(html).main_text
    assert all(part in text for part in ["# How high is it?", *RIVER])
    assert "Contact" not in text


@pytest.mark.parametrize("style", ["visibility: hidden", "display: none"])
def test_a_body_that_starts_hidden_is_kept(style):
    body = f'<div class="rich_media_content" id="js_content" style="{style}">{paragraphs(GARDEN)}'
    text = extract_page(page("小菜园", body + "</div>")).main_text
    assert all(paragraph in text for paragraph in GARDEN)


@pytest.mark.parametrize("html", ["", " ", "<html><script>x</script>", "<p>\u200b</p>"])
def test_a_page_without_text_gives_none(html):
    assert extract_page(html) == ("", [])


def test_the_cuts_leave_exactly_the_kept_blocks():
    layout, _ = read_page("<p>一<br>二</p><ul><li>a<li>é<li>c</ul><pre>x</pre><p>三")
    for choice in range(1 << len(layout.blocks)):
        kept = np.array([bool(choice >> i & 1) for i in range(len(layout.blocks))])
        lines = [b.prefix + b.text for b, keep in zip(layout.blocks, kept, strict=True) if keep]
        text = extractor._assemble(layout, kept).main_text
        assert text.replace("\n\n", "\n") == "\n".join(lines)


def test_a_saved_model_loads_unchanged(tmp_path):
    load_model().save(tmp_path / "model.npz")
    np.testing.assert_equal(load_model(tmp_path / "model.npz"), load_model())


def test_tag_soup_never_fails():
    rng = random.Random(0)
    tags = (
        "table tr td th caption pre code li ol h1 a sup math mfrac mover svg p br select rt title"
    )
    names = ["", "", "katex", "MathJax", "line", "gutter", "hljs-ln", "sr-only", "x y"]
    for _ in range(500):
        html = "".join(
            rng.choice([f'<{tag} class="{rng.choice(names)}" colspan=2>', f"</{tag}>", "1", "字. "])
            for tag in rng.choices(tags.split(), k=60)
        )
        extraction = extract_page(html)
        assert extraction.text.replace("# ", "") == convert_fragment(html).replace("# ", "")
        assert bool(extraction.main_text) == bool(extraction.text)


HOSTILE = {
    "deep": lambda n: "<div>x" * n,
    "deep marks": lambda n: "<sup><code>x" * n,
    "deep tables": lambda n: "<table><tr><td>1" * n,
    "deep formulas": lambda n: '<span class="katex">x' * n,
    "deep mathml": lambda n: "<math>" + "<mrow><mi>x</mi>" * n,
    "deep code": lambda n: "<pre>" + '<span class="gutter">x' * n,
    "unclosed": lambda n: "".join(f"<p><b id={i}>x" for i in range(n)),
    "wide": lambda n: "<p>The same words." * n,
    "spans": lambda n: "<table>" + "<tr><td rowspan=99999 colspan=99999>x<td>y" * n,
}


@pytest.mark.parametrize("make", HOSTILE.values(), ids=HOSTILE)
def test_work_and_output_grow_linearly(make):
    def cost(html):
        calls = 0

        def count(*_):
            nonlocal calls
            calls += 1

        sys.setprofile(count)
        try:
            size = len(extract_page(html).text)
        except PageTooComplexError:
            size = 0
        finally:
            sys.setprofile(None)
        return np.array([calls, size])

    extract_page(make(2))  # loads the kernels
    assert (cost(make(6000)) <= 6 * cost(make(1500))).all()


def test_a_huge_page_is_refused():
    with pytest.raises(PageTooComplexError, match="more than 500,000 tags"):
        extract_page("<p>" * 500_001)
