"""`inspect` and `init`."""

import json
import re
import tomllib

import pytest
from chat_support import write_talk
from reading_support import PROSE
from support import quartz, sample_texts, write_jsonl

from smokyquartz import QuartzError, build, clean, init, inspect, load_recipe, plan
from smokyquartz.data.inspection.starter_recipe import ComputeBudget, choose_sizes

MENU = "Home\nAbout us\nLog in\nShare on Facebook\nPrivacy Policy | Terms of Use\n"
HOSTILE = "<script>alert(1)</script>\x1b[2J mail ann.lee@gmail.com"
DIRTY = [*PROSE, MENU + PROSE[0], PROSE[1] + "锟斤拷\ufffd" * 9, HOSTILE]


def test_the_figures_agree_with_cleaning(tmp_path):
    path = write_jsonl(tmp_path / "raw.jsonl", DIRTY)
    profile = inspect(path, progress=False).sources["raw"]
    built = clean(path, tmp_path / "run", dedup=False, progress=False)
    (facts,) = built.stages["clean"].facts["sources"].values()
    assert (profile.records, profile.text_bytes, profile.exact) == (5, facts["bytes"], True)
    assert profile.kept_documents == facts["kept"] / 5
    assert profile.kept_text == facts["kept_bytes"] / facts["bytes"]
    assert set(facts["removed"]) <= set(profile.rules)
    assert profile.languages["zh"] == 2 / 5
    assert profile.length_shares[0] == 1 / 5
    assert profile.rules["too_short"].example.id == "raw/raw.jsonl:5"


def test_problems_show_before_cleaning_and_not_after(tmp_path):
    path = write_jsonl(tmp_path / "raw.jsonl", DIRTY)
    clean(path, tmp_path / "run", progress=False)
    before, after = inspect([path, tmp_path / "run"], progress=False).sources.values()
    assert "Share on Facebook" in before.problems["boilerplate"].example.text
    assert "锟斤拷" in before.problems["garbled text"].example.text
    assert [problem.documents for problem in after.problems.values()] == [0] * 5


@pytest.mark.parametrize("settings", [{}, {"kind": "verbatim"}])
def test_the_example_of_boilerplate_has_nothing_that_masks_took(settings):
    text = (
        f"Home | News | Sport | Weather | Contact us\nLog in\nShare on Facebook\n{PROSE[0]} The "
        "password: Tr0ub4dor3xyz opens it. Call me on 2345 6789 today.\nAll rights reserved.\n"
    )
    (profile,) = inspect([text], progress=False, **settings).sources.values()
    example = profile.problems["boilerplate"].example.text
    assert "Share on Facebook" in example
    assert not re.search(r"Tr0ub4dor|6789", example)


def test_a_rule_s_example_is_the_offending_passage_unless_that_is_private():
    damage = "The lamp in the old tower \ufffd\ufffd\ufffd\ufffd\ufffd\ufffd was lit."
    records = [{"text": f"{PROSE[0]} " * 3 + f"\n{damage * 9}", "url": "https://a.org/page"}]

    def examples(**settings):
        (profile,) = inspect(iter(records), progress=False, **settings).sources.values()
        return profile.rules["garbled"].example.text, profile.problems["garbled text"].example.text

    assert all(damage in example for example in examples())
    records.append({"text": damage * 2, "url": "https://blocked.org/page"})
    records += [records[0]] * 3
    assert examples(block_urls=["blocked.org"]) == ("", "")


def test_a_list_is_sampled_throughout_and_a_stream_from_its_start():
    texts = [PROSE[0]] * 500 + [PROSE[1]] * 500
    found = inspect({"list": texts, "stream": iter(texts)}, sample=100, progress=False).sources
    assert found["list"].languages["zh"] == pytest.approx(0.5, abs=0.15)
    assert found["stream"].languages == {"en": 1}


def test_text_stays_text_in_the_terminal_and_on_the_page(tmp_path):
    paths = [write_jsonl(tmp_path / name, [HOSTILE]) for name in ("<b>.jsonl", "other.jsonl")]
    shown = quartz("inspect", *paths, "--html", tmp_path / "page.html").stdout
    page = (tmp_path / "page.html").read_text()
    assert "<script>alert(1)" in shown
    assert "&lt;script&gt;alert(1)" in page
    assert "<script" not in page
    assert page.count('class="bar"') > 4
    for output in (shown, page):
        assert "\x1b" not in output
        assert "ann.lee" not in output


def test_examples_show_line_breaks_once_and_as_line_breaks():
    found = inspect(iter(["\u200b\n\u200b\none\r\n \r\n  two\rthree"]), progress=False)
    assert found.sources["data"].examples[0].text == "one\n  two\nthree"


def test_init_says_how_to_mix_the_unlike_files_of_a_folder(tmp_path):
    paths = [write_jsonl(tmp_path / f"raw/{name}.jsonl", [PROSE[n]]) for n, name in enumerate("ab")]
    assert "a source of its own" in init(tmp_path / "raw", tmp_path / "a", progress=False).text
    assert "a source of its own" not in init(paths, tmp_path / "b", progress=False).text


def test_init_writes_a_recipe_that_finds_its_files_from_where_it_is(tmp_path):
    write_jsonl(tmp_path / "raw/英 文.jsonl", [{"body": PROSE[0]}])
    write_jsonl(tmp_path / "raw/zh.jsonl", [{"body": PROSE[1]}])
    arguments = ["raw/英 文.jsonl", "raw/zh.jsonl", "--text-field", "body", "--out", "a/r.toml"]
    text = json.loads(quartz("init", *arguments, "--json", cwd=tmp_path).stdout)["text"]
    assert tomllib.loads(text)["sources"] == {
        "英 文": {"path": "../raw/英 文.jsonl", "text": "body", "group": "en"},
        "zh": {"path": "../raw/zh.jsonl", "text": "body", "group": "zh"},
    }
    built = build(
        load_recipe(tmp_path / "a/r.toml"), tmp_path / "run", until="encode", progress=False
    )
    assert built.stages["dedup"].facts["sources"]["zh"]["documents"] == 1


def test_what_init_leaves_as_comments_can_be_switched_on(tmp_path):
    path = write_jsonl(tmp_path / "en.jsonl", sample_texts("en"))
    draft = init(path, tmp_path / "recipe.toml", progress=False)
    draft.path.write_text(re.sub(r"(?m)^# (?=\[|\w+ = )", "", draft.text))
    recipe = load_recipe(draft.path)
    assert [phase.name for phase in recipe.phases] == ["base", "long"]
    assert recipe.evaluate.tasks == ["mmlu:cloze", "cmmlu:cloze"]


def test_init_gives_conversations_a_phase_of_their_own(tmp_path):
    paths = [write_jsonl(tmp_path / "en/en.jsonl", sample_texts("en")), write_talk(tmp_path)]
    base, chat = plan(init(paths, tmp_path / "recipe.toml", progress=False).path).phases
    assert (base.chat, chat.chat, len(chat.source_shares)) == (False, True, 1)


def test_init_overwrites_nothing_and_refuses_a_source_that_would_be_empty(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["buy now"])
    with pytest.raises(QuartzError, match="exists"):
        init(path, path)
    with pytest.raises(QuartzError, match="would keep nothing of 'a'"):
        init(path, tmp_path / "recipe.toml", progress=False)


def test_sizes_follow_the_data_until_the_machine_limits_them():
    laptop, cluster = ComputeBudget("", 4e14), ComputeBudget("", 1e21)
    little, much = {"chinese": 1e6}, {"chinese": 1e12, "english": 1e12, "code": 1e11}
    assert choose_sizes(little, cluster) == choose_sizes(little, laptop)
    assert choose_sizes(little, laptop).vocabulary == {"english": 0, "chinese": 2000, "code": 0}
    assert sum(choose_sizes(much, cluster).vocabulary.values()) == 68_000
    sizes = choose_sizes(much, laptop)
    parameters = sizes.model.parameters(sum(sizes.vocabulary.values()))
    assert 6 * parameters * sizes.steps * sizes.batch_tokens == pytest.approx(4e14, rel=0.01)


def test_a_page_replaces_only_an_earlier_page(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", PROSE)
    before = corpus.read_bytes()
    with pytest.raises(QuartzError, match=r"a\.jsonl exists"):  # before the input is looked for
        inspect(tmp_path / "missing.jsonl", html=corpus)
    assert corpus.read_bytes() == before
    for _ in range(2):
        assert inspect(corpus, html=tmp_path / "page.html", progress=False).html.exists()


def test_files_that_are_left_out_lower_the_share_kept(tmp_path):
    size = write_jsonl(tmp_path / "raw/a.jsonl", PROSE).stat().st_size
    (tmp_path / "raw/scan.unknown").write_bytes(bytes(size // 2))
    profile = inspect(tmp_path / "raw", preset="none", progress=False).sources["raw"]
    assert profile.kept_text == pytest.approx(2 / 3, abs=0.15)
    text = init(tmp_path / "raw", tmp_path / "r.toml", preset="none", progress=False).text
    assert f"keeps about {profile.kept_text:.1%}" in text
    assert "of an unknown type" in text


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["en.jsonl"], ["en"]),
        (["en.jsonl", "zh.jsonl"], ["en", "zh"]),
        (["c4-00000-of-00002.jsonl", "c4-00001-of-00002.jsonl"], ["raw"]),
        (["c4.000.jsonl", "c4.001.jsonl", "wiki.jsonl"], ["c4", "wiki"]),
        (["empty.jsonl", "en.jsonl"], ["en"]),
    ],
)
def test_clean_and_init_make_the_same_sources(tmp_path, files, names):
    paths = [write_jsonl(tmp_path / "raw" / name, PROSE * ("empty" not in name)) for name in files]
    cleaned = clean(paths, tmp_path / "run", progress=False).stages["clean"].facts["sources"]
    drafted = tomllib.loads(init(paths, tmp_path / "r.toml", progress=False).text)["sources"]
    assert list(cleaned) == list(drafted) == names


def test_a_run_whose_sources_are_named_by_folder_keeps_its_ids(tmp_path):
    paths = [write_jsonl(tmp_path / f"raw/{name}.jsonl", PROSE) for name in ("en", "zh")]
    clean({"raw": paths}, tmp_path / "run", progress=False)
    stage = clean(paths, tmp_path / "run", progress=False).stages["clean"]
    assert (list(stage.facts["sources"]), stage.reason) == (["raw"], None)
