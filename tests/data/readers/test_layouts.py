"""Known layouts, fields and templates."""

import json

import pyarrow as pa
import pytest
from reading_support import (
    PROSE,
    as_parquet,
    column,
    json_lines,
    plan,
    read,
    read_plan,
    save,
    texts,
)
from support import rows, sample_texts, write_jsonl

import smokyquartz
from smokyquartz import QuartzError
from smokyquartz.data.readers.fields import parse_count

EXAM = {
    "q_main": "1+1=?",
    "option_a": "1",
    "option_b": "2",
    "option_c": "",
    "answer_detail": "数一数",
}
BAIKE = {"title": "茶", "summary": None, "sections": [{"title": "产地", "content": "福建"}]}
KOL = {"INSTRUCTION": "问", "RESPONSE": "答", "METADATA": '{"url": "u", "upvotes": "赞同 15"}'}
PILE = {"Github": "code", "Books3": "book", "PubMed Central": "paper", "StackExchange": "qa"}
PILE |= {"Wikipedia (en)": "wiki", "DM Mathematics": "exam", "Pile-CC": "web"}

KNOWN = [
    ({"text": "t", "meta": {"arxiv_id": "1", "url": "u"}}, "t", "paper", "u", None),
    ({"text": "t", "meta": {"repo_name": "r"}}, "t", "code", None, None),
    ({"text": "t", "meta": '{"short_book_title": "b"}'}, "t", "book", None, None),
    ({"text": "t", "meta": {"title": "b"}}, "t", "book", None, None),
    ({"text": "t", "meta": {"title": "b", "url": "u"}}, "t", "web", "u", None),
    ({"text": "t", "meta": {"question_score": "1"}}, "t", "qa", None, None),
    ({"text": "t", "meta": {"redpajama_set_name": "RedPajamaGithub"}}, "t", "code", None, None),
    ({"content": "c", "max_stars_repo_path": "a.py"}, "c", "code", None, None),
    ({"title": "题", "content": "文", "dataType": "科技"}, "题\n文", "web", None, None),
    ({"title": "", "content": "文", "dataType": ""}, "文", "web", None, None),
    ({"id": "x", "content": "文"}, "文", "web", None, None),
    ({"raw_content": "t", "title": "x", "url": "u"}, "t", "web", "u", None),
    ({"text": "t", "added": "", "source": "gutenberg"}, "t", "book", None, None),
    ({"text": "t", "added": "", "source": "cc", "metadata": {"url": "u"}}, "t", "web", "u", None),
    ({"text": "t", "title": "x", "url": "?curid=1"}, "t", "wiki", "?curid=1", None),
    ({"text": "t", "title": "x", "url": "u", "likes": "7"}, "t", "web", "u", 7),
    (BAIKE, "茶\n产地\n福建", "wiki", None, None),
    ({"news_id": 1, "title": "题", "content": "文"}, "题\n文", "news", None, None),
    ({"qid": 1, "title": "问", "desc": "", "content": "答", "star": 0}, "问\n答", "qa", None, 0),
    ({"qid": 1, "title": "问", "desc": "详", "answer": "答"}, "问\n详\n答", "qa", None, None),
    ({"qid": 1, "title": "问 ", "desc": "问", "answer": "答"}, "问\n答", "qa", None, None),
    ({"title": "题", "content": "题\n文", "dataType": ""}, "题\n文", "web", None, None),
    ({"title": "茶", "content": "茶是饮料", "dataType": ""}, "茶\n茶是饮料", "web", None, None),
    (KOL, "问\n答", "qa", "u", 15),
    (EXAM | {"std_ans": "B"}, "1+1=?\nA. 1\nB. 2\n答案：B\n解析：数一数", "exam", None, None),
    ({"q_main": "1+1=?", "std_ans": "", "answer": "2"}, "1+1=?\n答案：2", "exam", None, None),
    ({"content": "c", "repository_name": "r", "lang": "C"}, "c", "code", None, None),
    *(
        (fields | {"text": "t"}, "t", kind, None, None)
        for name, kind in PILE.items()
        for fields in ({"meta": {"pile_set_name": name}}, {"pile_set_name": name})
    ),
    ({"仓库名": "r", "path": "a.py", "text": "t"}, "t", "code", None, None),
    ({"仓库名": "r", "message": "m", "diff": "+a"}, "m\n\n+a", "code", None, None),
    ({"段落": [{"行号": 1, "内容": "甲"}, {"行号": 2, "内容": "乙"}]}, "甲\n乙", "web", None, None),
    ({"问": "甲", "答": "乙", "元数据": {"问题明细": ""}}, "甲\n乙", "qa", None, None),
    ({"主题": "题", "回复": [{"楼ID": "1", "回复": "甲"}] * 2}, "题\n甲\n甲", "qa", None, None),
    ({"段落": [{"zh_text": "茶", "en_text": "tea"}]}, "茶\n\ntea", "qa", None, None),
    ({"文件名": "a", "zh_text": "茶", "en_text": "tea"}, "茶\ntea", "qa", None, None),
    ({"块类型": "文字", "文本": "茶", "OCR文本": None, "图片": None}, "茶", "web", None, None),
    ({"data": "文"}, "文", "web", None, None),
    ({"text": "<|im_start|>甲<|im_end|> <|im_start|>乙<|im_end|>"}, "甲\n\n乙", "qa", None, None),
    ({"text": "<s>甲</s> <s>乙<s>丙</s>丁</s>"}, "甲\n\n乙<s>丙</s>丁", "qa", None, None),
    ({"text": "<|im_start|>user\n甲"}, "<|im_start|>user\n甲", "web", None, None),
    ({"chosen": "blue", "rejected": "green"}, "blue", "web", None, None),
    ({"text": "t", "prompt": "p", "completion": "c"}, "t", "web", None, None),
]  # fmt: skip


def test_each_record_takes_its_own_layout(tmp_path):
    records = read(save(tmp_path / "a.jsonl", json_lines(known[0] for known in KNOWN)))
    found = [(r["text"], r["kind"], r["url"], r["likes"]) for r in records]
    assert found == [known[1:] for known in KNOWN]


RECORD = {
    "Title": "T",
    "page": {"body": "B", "link": "u", "votes": "1.2 万"},
    "turns": [{"role": "a", "say": "hi"}, {"role": "b", "say": "ho"}],
    "a.b": "dotted",
}


@pytest.mark.parametrize(
    ("setting", "text", "gone"),
    [
        ("title", "T", '"T"'),
        ("page.body", "B", '"B"'),
        ("a.b", "dotted", "dotted"),
        ("turns.say", "hi\nho", "say"),
        ("turns.1.say", "ho", "ho"),
        ("# {title}\n\n{page.body}!", "# T\n\nB!", '"B"'),
    ],
)
def test_text_names_a_field_or_a_template_and_meta_keeps_the_rest(tmp_path, setting, text, gone):
    path = save(tmp_path / "a.jsonl", json_lines([RECORD] * 2))
    record, _ = read(path, text=setting, url="page.link", likes="page.votes")
    assert (record["text"], record["url"], record["likes"]) == (text, "u", 12_000)
    assert gone not in record["meta"]
    assert column(json.loads(record["meta"])["turns"], "role") == ["a", "b"]


def test_naming_the_text_keeps_the_kind_of_the_layout(tmp_path):
    path = save(tmp_path / "a.jsonl", json_lines([{"content": "c", "max_stars_repo_path": "a"}]))
    assert column(read(path, text="content"), "kind") == ["code"]


def test_a_users_template_keeps_a_repeated_line(tmp_path):
    path = save(tmp_path / "a.jsonl", json_lines([{"q": "你好", "a": "你好"}]))
    assert texts(path, text="{q}\n{a}") == ["你好\n你好"]


def test_a_template_does_without_a_field_that_only_some_have(tmp_path):
    path = save(tmp_path / "a.jsonl", json_lines([{"b": "x"}, {"a": "y", "b": "z"}]))
    assert texts(path, text="{a}\n\n{b}") == ["x", "y\n\nz"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"no readable record.*Its fields are: Title, page\.body.*--text-field"),
        ({"text": "titel"}, r"'titel' gives it no text. Its fields are: Title"),
        ({"text": "{titel}\n{page.body}"}, "has the field 'titel'. Did you mean 'Title'"),
        ({"text": "title", "likes": "page.vote"}, "has the field 'page.vote'"),
    ],
)
def test_a_mistyped_field_is_an_error_that_lists_what_is_there(tmp_path, settings, message):
    with pytest.raises(QuartzError, match=message):
        read(save(tmp_path / "a.jsonl", json_lines([RECORD] * 2)), **settings)


def test_parse_count():
    counts = {15: 15, 3.0: 3, "-2": -2, "赞同 4432": 4432, "1,234 likes": 1234, "1.5k": 1500}
    counts |= dict.fromkeys(["1.200", "1\u202f200", "1.2E+03", "1.200E+03", "1.200k"], 1200)
    counts |= {3.125: 3, "15.0": 15, "1 234 567": 1234567, "12 2024": 12}
    assert {value: parse_count(value) for value in counts} == counts
    assert [parse_count(value) for value in (None, "", "赞同", float("nan"), "#DIV/0!")] == [
        None
    ] * 5


def test_every_real_sample_is_read_with_no_setting(shared_data):
    found = {}
    for folder in sorted((shared_data / "formats").iterdir()):
        encoding = "gb18030" if folder.name == "gb18030" else "utf-8"
        records, reading = read_plan(plan(folder, encoding=encoding))
        assert not any(column(records, "fault"))
        assert not reading["skipped"]
        found[folder.name] = len(records), " ".join(sorted(set(column(records, "kind"))))
    assert found == {
        "baidu_baike": (8, "wiki"),
        "c4": (57, "web"),
        "ccnet": (19, "web"),
        "commoncrawl": (6, "web"),
        "dolma": (10, "web"),
        "fineweb": (10, "web"),
        "gb18030": (62, "news"),
        "news2016zh": (1, "news"),
        "redpajama_v1": (78, "code paper qa web wiki"),
        "skypile": (16, "web"),
        "starcoder": (90, "code"),
        "wanjuan": (19, "web"),
        "wikiextractor": (23, "wiki"),
        "wudao": (22, "web"),
        "zhihu": (112, "qa"),
    }


def test_a_text_of_many_values_suggests_both_fixes(tmp_path):
    path = save(tmp_path / "a.json", '{"text": {"0": "a", "1": "b"}}')  # as pandas saves a table
    with pytest.raises(QuartzError, match=r"to '\{text\}'.*one record a line"):
        read(path)
    assert texts(path, text="{text}") == ["a\nb"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_other_long_text_is_counted_and_stays_in_meta(tmp_path, name):
    short = {"text": "A title", "answer": "No.", "link": "a/" * 200, "notes": [{"body": "a b"}]}
    records = [
        short,
        short | {"answer": PROSE[1]},
        short | {"answer": PROSE[0], "notes": [{"body": "a b"}] * 70},
        short | {"text": PROSE[0] * 20, "answer": PROSE[0]},  # small beside its text
    ]
    content = (
        as_parquet(pa.Table.from_pylist(records)) if "parquet" in name else json_lines(records)
    )
    found, reading = read_plan(plan(save(tmp_path / name, content)))
    assert reading["unused_fields"] == {"answer": 2, "notes.body": 1}
    assert json.loads(found[1]["meta"])["answer"] == PROSE[1]


def test_keys_that_are_data_do_not_give_endless_names(tmp_path):
    records = ({"text": "t", f"key{n}": PROSE[0]} for n in range(80))
    _, reading = read_plan(plan(save(tmp_path / "a.jsonl", json_lines(records))))
    assert (len(reading["unused_fields"]), reading["unused_fields"]["(others)"]) == (51, 30)


def test_an_earlier_run_is_masked_and_filtered_as_its_source_says(tmp_path):
    raw = [{"text": f"{text} li.wei@quartzmail.cn", "url": f"https://s{n}.org/"}
           for n, text in enumerate(PROSE)]  # fmt: skip
    write_jsonl(tmp_path / "raw.jsonl", raw)

    def build(name, source):
        recipe = save(tmp_path / f"{name}.toml", f"sources.a = {{{source}}}")
        smokyquartz.build(recipe, tmp_path / name, until="dedup", progress=False)
        return column(rows(tmp_path / name / "corpus"), "text")

    assert build("first", 'path = "raw.jsonl", mask = false') == column(raw, "text")
    assert build("same", 'path = "first", mask = false') == column(raw, "text")
    assert build("masked", 'path = "first"') == [f"{text} <EMAIL>" for text in PROSE]
    assert build("less", 'path = "masked", block_urls = ["s0.org"]') == [f"{PROSE[1]} <EMAIL>"]


def test_what_an_earlier_run_held_out_is_not_trained_on(tmp_path):
    write_jsonl(tmp_path / "raw.jsonl", ({"text": text} for text in sample_texts("en")))
    trained = []
    for name, path, share in [("first", "raw.jsonl", 0.25), ("second", "first", 0)]:
        source = f'sources.a.path = "{path}"\nvalidation.share = {share}'
        recipe = save(tmp_path / f"{name}.toml", source)
        smokyquartz.build(recipe, tmp_path / name, until="dedup", progress=False)
        corpus = rows(tmp_path / name / "corpus")
        trained.append({row["text"] for row in corpus if row["split"] == "train"})
        assert 0 < len(trained[-1]) < len(corpus)
    assert trained[0] == trained[1]
