"""The built-in edits of adverts, doubled text, markup and code."""

import json
import re

import pytest
from cleaning_samples import ARTICLE, ESSAY, PARAGRAPHS, POEM

from smokyquartz.data.cleaning import patterns


@pytest.mark.parametrize(
    ("text", "after", "advert"),
    [
        (ESSAY, "河。", "更多精彩内容请关注微信公众号山水之间。"),
        (ESSAY, "河。", "全场包邮，立即抢购！"),
        (ESSAY, "河。", "（扫码关注公众号，获取更多内容）"),
        (ESSAY, "早晨吧。", "（责任编辑：某某）返回搜狐，查看更多"),
        (ARTICLE, "a harbour. ", "Click here to subscribe to our weekly letter! "),
        (ARTICLE, "a harbour. ", "Order now and enjoy free shipping. "),
    ],
    ids=range(6),
)
def test_an_advert_inside_a_line_is_cut(clean, text, after, advert):
    assert clean(text.replace(after, after + advert, 1)).text == text


@pytest.mark.parametrize(
    ("text", "after", "sentence"),
    [
        (ESSAY, "河。", "未经许可，不得转载他人作品，否则应当承担赔偿责任。"),
        (ESSAY, "河。", "未经授权，不得转载，这是行业里人人都懂的规矩，却少有人遵守。"),
        (ESSAY, "河。", "这家咖啡连锁店采用高SKU数、不断推出爆款的产品策略，业绩持续增长。"),
        (ARTICLE, "a harbour. ", "The wholesale market had cheap fish for sale until noon. "),
    ],
    ids=range(4),
)
def test_a_sentence_that_uses_the_words_of_adverts_stays(clean, text, after, sentence):
    assert clean(text := text.replace(after, after + sentence, 1)).text == text


@pytest.mark.parametrize(
    ("text", "residue"),
    [
        (ESSAY, "编辑 小甲校对 小乙返回搜狐，查看更多责任编辑："),
        (ESSAY, "编辑 | 李 冉责编 | 王小二"),
        (ESSAY, " 編輯：林小丙 審核：陳丁"),
        (f"{ESSAY}记者 王小二", "返回搜狐，查看更多责任编辑："),
        (f"{ESSAY}资料：市绿化局", "分享让更多人看到"),
        (f"{ESSAY}供图：王小二", "责任编辑：李四"),
        (ESSAY, "[阅读全文]"),
        (ARTICLE, " Continue reading →"),
        (ARTICLE, " The post A day at the harbour appeared first on Larkfield.com."),
    ],
    ids=range(9),
)
def test_residue_at_the_end_of_a_paragraph_is_cut(clean, text, residue):
    assert clean(text + residue).text == text
    assert clean(f"{text}{residue}\n{PARAGRAPHS[0][::-1]}").text.startswith(f"{text}\n")


@pytest.mark.parametrize(
    "text",
    [
        f"{ESSAY}编辑说，校对是一件苦差事。",
        f"{ESSAY}编辑 们都很高兴",
        f"{ESSAY}审核：材料齐全的，三日内办结。",
        f"{ESSAY}审核：通过",
        f"{ARTICLE} Children who visit the library read more",
        f"{ARTICLE} Read more books.",
    ],
    ids=range(6),
)
def test_an_ending_that_uses_the_words_of_credits_stays(clean, text):
    assert clean(text).text == text


def test_a_line_about_copyright_law_stays_and_a_notice_goes(clean):
    law = "法律有明确规定。未经许可，不得转载他人作品，否则应当赔偿。法院据此判令被告赔偿三万元。"
    assert clean(f"{ESSAY}\n{law}\n未经许可，不得转载。").text == f"{ESSAY}\n{law}"


def test_lost_emoji_go_but_a_lost_word_counts_as_garbled(clean):
    lost = "\ufffd" * 8
    line, tail, inside = clean(f"{lost}\n{ESSAY}", ESSAY + lost, ESSAY.replace("河", lost))
    assert [(r.rule, r.text.strip()) for r in (line, tail)] == [(None, ESSAY)] * 2
    assert (inside.rule, inside.edits) == ("garbled", [])


def test_wiki_loses_variant_markup_and_emptied_brackets(clean):
    raw = "-{zh-cn:鼠标;zh-tw:滑鼠}-（英语：；法语：）是设备（英语：mouse）。"
    raw += "Kelby (, ) is one. Let (, ) be."
    plain = "鼠标是设备（英语：mouse）。Kelby is one. Let (, ) be."
    assert clean(f"{ESSAY}\n{raw}", kind="wiki").text == f"{ESSAY}\n{plain}"


def test_an_advert_is_not_trimmed_until_it_passes(clean):
    pitch = "今天只要九十九！不买一定后悔！全家老小都用得上！送礼自用两相宜！错过再等一整年！"
    assert clean(f"厂家直销！{pitch}全国包邮！仓库里剩下的已经不多了！立即抢购！").rule == "adverts"


@pytest.mark.parametrize("kind", ["web", "qa"])
@pytest.mark.parametrize("between", ["", " ", "\n\n"])
def test_a_body_written_twice_loses_its_copy_and_more_copies_are_spam(clean, kind, between):
    once = f"你最难忘的是哪条河？\n{ESSAY}"
    twice, *more = clean(*(once + (between + ESSAY) * n + "\n" for n in (1, 3, 4, 7)), kind=kind)
    assert (twice.rule, twice.text) == (None, once)
    assert all(result.rule and not result.edits for result in more)


def test_a_refrain_is_not_a_second_copy(clean):
    refrain = POEM.split("\n\n")[1]
    assert clean(text := f"{ARTICLE}\n{refrain}\n{refrain}").text == text


def test_leftover_html_goes_but_a_lesson_on_html_stays(clean):
    text = PARAGRAPHS[1]
    page = f"<div><p>{text.replace(' a ', ' &amp; ')}</p></div><script>go(1 < 2);</script>"
    assert clean(page).text.strip() == text.replace(" a ", " & ")
    lesson = f"{ARTICLE}\nWrite <br> for a break, <p> for a paragraph and `&nbsp;` for a space."
    assert clean(lesson).text == lesson


def test_a_run_of_entities_is_not_half_decoded(clean):
    assert clean(text := f"{ARTICLE}\nMount /swap/ &amp;&amp; go on.").text == text


def test_line_ends_and_invisible_characters_do_not_change_the_result(clean):
    saved = "\ufeff" + ARTICLE.replace("\n", "\r\n"), ARTICLE.replace("\n", "\r")
    assert [r.text for r in clean(*saved)] == [ARTICLE] * 2


def test_wiki_loses_citations_and_wikitext(clean):
    raw = (
        "'''Kelby''' is a [[port town|port]] on the [[coast]].[1][12] It has a wall.<ref>Ibid</ref>"
    )
    tail = " It is old.[citation needed]\n河很浅[3]，水很清。[4]"
    plain = "Kelby is a port on the coast. It has a wall. It is old.\n河很浅，水很清。"
    assert clean(f"{ARTICLE}\n{raw}{tail}", kind="wiki").text == f"{ARTICLE}\n{plain}"


@pytest.mark.parametrize("kind", ["wiki", "paper"])
def test_latex_and_indexes_stay(clean, kind):
    text = ARTICLE + r" See [3]: $\sqrt[3]{x^{{2}}}$, a[1], [[1],[2]], \footnotemark[2], 区间[1,2]."
    assert clean(text, kind=kind).text == text


CODE = "def mean(xs):\r\n\tif not xs:\r\n\t\treturn 0  \r\n\treturn sum(xs) / len(xs)\r\n"


def test_starcoder_markers_go_to_meta_and_white_space_is_untouched(clean):
    marked = f"<reponame>lab/stats<filename>src/mean.py<gh_stars>1-10\n{CODE}"
    result = clean({"text": marked, "meta": '{"id":7}'}, kind="code")
    assert (result.text, result.language) == (CODE, "code")
    assert json.loads(result.meta) == {"id": 7, "repository": "lab/stats", "path": "src/mean.py"}


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        (f"// Code generated by stubgen. DO NOT EDIT.\n{CODE}", "generated"),
        ("".join(f"function f{i}(a){{return a+b}};" for i in range(99)), "minified"),
        ("table = [\n" + "    0x1f, 0x2a, 0x3b, 0x4c,\n" * 99 + "]", "encoded_data"),
        ("\n".join(f"{i},{i * 31},{i * 977}" for i in range(99)), "digits"),
        ("<issue_start><issue_comment>Title: it fails\nusername_0: Any idea?", "github_issue"),
        (f"# The id is generated by the server, so do not edit it.\n{CODE}", None),
    ],
    ids=lambda value: str(value)[:12],
)
def test_generated_minified_and_data_files_are_removed(clean, text, rule):
    assert clean(text, kind="code").rule == rule


def test_no_prefilter_counts_far_over_any_character():
    """RE2 would build a state for each count and each state of the other prefilters."""
    names = [name for table in patterns.builtin_table("patterns").values() for name in table]
    prefilters = [patterns._prefilter(name) for name in names if patterns.pattern_entry(name)]
    assert len(prefilters) > 15
    assert [each for each in prefilters if re.search(r"(?:\.|\[\^[^]]*])\{\d+,\d{3}", each)] == []
