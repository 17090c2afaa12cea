"""The cards in a model's folder."""

import hashlib
import re
import tomllib

import pytest
from browser import NAME
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from support import RECIPE, edit, sample_texts, write_jsonl

import smokyquartz


def read(folder, name):
    return (folder / name).read_text("utf-8")


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def test_the_model_card_is_one_that_the_hub_reads(built_run):
    folder = built_run / "models/long"
    card = ModelCard.load(folder / "README.md")
    assert (card.data.library_name, card.data.language) == ("transformers", ["zh", "en", "code"])
    assert f"{sha256(folder / 'model.safetensors')}  model.safetensors" in card.text
    assert re.findall(r"^\| (\w+) \| [a-z]+, ", card.text, re.MULTILINE) == ["base", "long"]
    assert "| long |" not in read(built_run / "models/base", "README.md")


def test_the_data_card_has_the_recipe_the_rules_the_digests_and_the_tokens(built_run):
    card = read(built_run / "models/long", "DATA_CARD.md")
    assert tomllib.loads(card.partition("```toml")[2].strip("`\n")) == tomllib.loads(RECIPE)
    assert "minified (mean_line above 250)" in card
    assert f"{sha256(built_run.parent / 'raw/zh.jsonl')}  zh/zh.jsonl" in card
    assert sha256(built_run / "models/long/raw_files.sha256") in card
    assert sha256(built_run / "tokenizer/tokenizer.json") in card
    assert trained_tokens(card) == 34 * 512


def trained_tokens(card):
    counts = re.findall(r"\| [\d,]+ \| ([\d,]+) \| [\d.]+% \| [\d.]+ \|", card)
    return sum(int(count.replace(",", "")) for count in counts)


@pytest.mark.parametrize("name", ["README.md", "DATA_CARD.md"])
def test_names_stay_text_and_no_path_of_the_machine_is_there(hostile_run, name):
    card = read(hostile_run / "models/long", name)
    shown = MarkdownIt().enable("table").render(card)
    assert f"<td>{NAME.replace('&', '&amp;').replace('<', '&lt;').replace('>', '&gt;')}</td>" in (
        shown.replace(' style="text-align:left"', "")
    )
    assert "<img" not in shown
    assert str(hostile_run.parent) not in card
    assert "quiz" in card


def test_a_new_licence_rewrites_the_cards_and_trains_nothing(project):
    for licence, until, ran in [("PSF-2.0", None, ["report"]), ("MIT", "train", [])]:
        (project / "recipe.toml").write_text(RECIPE)
        edit(project / "recipe.toml", 'kind = "code"', f'kind = "code"\nlicense = "{licence}"')
        built = smokyquartz.build(project / "recipe.toml", project / "run", until=until)
        assert [name for name, stage in built.stages.items() if stage.reason] == ran
        assert f"| code | code | {licence} |" in read(project / "run/models/base", "DATA_CARD.md")
        assert (project / "run/report.html").exists() == bool(ran)
    assert not (project / "run/edited").exists()


def test_an_exported_checkpoint_has_cards_of_its_own_step(hostile_run, tmp_path):
    smokyquartz.export(hostile_run, tmp_path, format="model", phase=NAME, step=8)
    card = read(tmp_path, "README.md")
    assert "after step 8 of 16" in card
    assert sha256(tmp_path / "model.safetensors") in card
    assert "## Scores" not in card
    assert trained_tokens(read(tmp_path, "DATA_CARD.md")) == 8 * 4096


@pytest.mark.parametrize(
    ("source", "tables", "said", "unsaid"),
    [
        ("", "", ["Exact copies were", "Jaccard similarity of 0.8", "No benchmark's"], ["URL an"]),
        ("mask = false", "[dedup]\nverify = false", ["LSH bucket", "was not masked"], ["Jaccard"]),
        ("compare_only = true", "", ["Copies were not removed"], ["Exact copies were"]),
        (
            'kind = "verbatim"',
            "[dedup]\nenabled = false",
            ["Copies were not", "was not masked"],
            [],
        ),
        (
            "",
            '[sources.b]\npath = "b.jsonl"\nmask = false',
            ["pages whose URL another source has", "was masked, except in b."],
            [],
        ),
    ],
)
def test_the_data_card_says_what_this_run_did(tmp_path, source, tables, said, unsaid):
    texts = enumerate(sample_texts("en"))
    pages = [{"text": text, "url": f"https://example.org/{n % 15}"} for n, text in texts]
    write_jsonl(tmp_path / "a.jsonl", pages[:10])
    write_jsonl(tmp_path / "b.jsonl", pages[10:25])
    (tmp_path / "recipe.toml").write_text(
        f'[sources.a]\npath = "a.jsonl"\n{source}\n{tables}\n'
        "[tokenizer]\nenglish = 50\nchinese = 0\ncode = 0\n[model]\nlayers = 1\nhidden = 32\n"
        '[[phases]]\nname = "base"\ncontext = 32\nbatch_tokens = 32\nsteps = 1\n'
    )
    smokyquartz.build(tmp_path / "recipe.toml", tmp_path / "run", progress=False)
    card = read(tmp_path / "run/models/base", "DATA_CARD.md")
    assert [words for words in [*said, *unsaid] if words in card] == said
