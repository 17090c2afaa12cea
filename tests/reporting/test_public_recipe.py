"""What may be published of a recipe's places."""

import pytest

from smokyquartz import parse_recipe
from smokyquartz.reporting.public_recipe import public_place, public_recipe


@pytest.mark.parametrize(
    ("given", "public"),
    [
        ("raw/zh/*.json", "raw/zh/*.json"),
        ("HuggingFaceFW/fineweb-edu", "HuggingFaceFW/fineweb-edu"),
        ("/home/ann/raw/*.json", "…/*.json"),
        ("~/raw/c4/", "…/c4"),
        ("../../ann/c4.json", "…/c4.json"),
        ("/home/ann/rules.py:drop", "…/rules.py:drop"),
        ("file:///home/ann/c4.json", "…/c4.json"),
        ("https://ann:pa/ss@example.org/a.json?sig=secret", "https://example.org/a.json"),
        ("s3://key:secret@bucket/part-?.json", "s3://bucket/part-?.json"),
        ("s3://ann:se::cret@bucket/a.json", "s3://bucket/a.json"),
        ("abfs://box/a.json?sv=1&sig=se/cret", "abfs://box/a.json"),
        ("https://example.org/b/../a.json?sig=secret", "…/a.json"),
        ("https://example.org/s/k3x9qz1mw7pb4ty/a.json", "https://example.org/s/…/a.json"),
        ("https://example.org/hf_qWeRtYuIoPaSdFgHjKlZxCvBnM/a", "https://example.org/…/a"),
        ("https://example.org/0b9e4c1a-77d2-4e0f-9a31-5c6d7e8f9a0b/a", "https://example.org/…/a"),
        (f"hf://datasets/a/b/{'3f' * 20}/a.json", f"hf://datasets/a/b/{'3f' * 20}/a.json"),
        ("s3://c/CC-2023-50/1700679099281.67/a", "s3://c/CC-2023-50/1700679099281.67/a"),
        ("hf://datasets/BAAI/IndustryCorpus2/a", "hf://datasets/BAAI/IndustryCorpus2/a"),
        ("zip://*.json::/home/ann/all.zip", "zip://*.json::…/all.zip"),
        ("cache::ftp://ann:secret@example.org/a.json", "cache::ftp://example.org/a.json"),
    ],
)
def test_a_place_loses_its_credentials_and_its_folders_outside_the_project(given, public):
    assert public_place(given) == public


def test_every_key_of_a_recipe_is_covered(tmp_path):
    source = {"path": ["https://ann:secret@example.org/a.json"], "block_lists": ["/home/ann/b.txt"]}
    tables = {"sources": {"web": source}, "model": {"start": "/home/ann/llama"}}
    assert public_recipe(parse_recipe(tables, tmp_path)) == {
        "sources": {"web": {"path": ["https://example.org/a.json"], "block_lists": ["…/b.txt"]}},
        "model": {"start": "…/llama"},
    }
