"""Block lists: each format is understood, each other line is refused, and matches are counted."""

import re

import pyarrow as pa
import pytest
from cleaning_samples import ESSAY
from support import write_jsonl

import smokyquartz
from smokyquartz import QuartzError
from smokyquartz.core.store.run import Run
from smokyquartz.data.cleaning.block_lists import read_list
from smokyquartz.data.cleaning.url_filter import UrlBlockList, blocked_signal

SPAM, JUNK = "https://spam.example/a", "https://www.junk.example/b"
URLS = [SPAM, JUNK, "https://good.example/watch?v=1", "http://localhost/", "http://0.0.0.0/", None]


@pytest.fixture
def blocked(tmp_path):
    def blocked(text, urls=URLS, name="list.txt", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        lists = [UrlBlockList(name, read_list(tmp_path / name))]
        signal = blocked_signal(lists, pa.array(urls, pa.string()))
        return [url for url, is_blocked in zip(urls, signal, strict=True) if is_blocked]

    return blocked


@pytest.mark.parametrize(
    "text",
    [
        "spam.example\r\n\r\n  JUNK.example.  # ads\r\n",
        "*.spam.example\n.junk.example\n",
        "http://spam.example/\nwww.junk.example/b/\n",
        "domain,category\nspam.example,spam\n,\njunk.example,ads\n",
        '"Seen on";"Domain name"\n"good.example";"spam.example"\ngood.example;junk.example\n',
        "类别,域名\n垃圾,spam.example\n广告,junk.example\n",
        f"domain,url\ngood.example,{SPAM}\ngood.example,{JUNK}\n",
        "1,spam.example,0.95\n2,junk.example,0.5\n",
        "spam.example\tspam and scams\njunk.example\tads, mostly\n",
        "spam.example spam\njunk.example   pop-up ads\n",
        "127.0.0.1 localhost\n::1 ip6-localhost\nff02::1 ip6-allnodes\n0.0.0.0 0.0.0.0\n"
        "0.0.0.0\tspam.example junk.example#ads\n",
        "[Adblock Plus 2.0]\n! Title: good.example\n||spam.example^\n||junk.example^$important\n"
        "good.example##.banner\n||good.example^$third-party\n",
        "||example^\n@@||good.example^\n",
        "||spam.example/a^\n||junk.example/*\n",
        "address=/spam.example/junk.example/0.0.0.0\n",
        "address=/spam.example/#\nlocal=/junk.example/\n",
        "server=/example/\nserver=/good.example/#\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_format_blocks_the_same_pages(blocked, text, encoding):
    assert blocked(text, encoding=encoding) == [SPAM, JUNK]


@pytest.mark.parametrize(
    ("entry", "hits", "misses"),
    [
        (
            "https://v.example/watch?v=1&utm_source=mail",
            ["v.example/watch?v=1", "https://m.v.example/watch?t=9&v=1#top"],
            ["v.example/watch?v=2", "v.example/watch?v=12", "v.example/watch", "v.example/?v=1"],
        ),
        ("cafe\u0301.example", ["caf\xe9.example/a", "xn--caf-dma.example"], ["cafe.example"]),
        ("v.example/?p=1&q=2", ["v.example?q=2&p=1"], ["v.example/?p=1", "v.example/a?p=1&q=2"]),
        ("app.example/#!/ads", ["app.example/#!/ads/1"], ["app.example/", "app.example/#!/news"]),
        ("www.blogs.example", ["blogs.example/a", "www.blogs.example"], ["ann.blogs.example"]),
        ("例子.example/新闻", ["xn--fsqu00a.example/%E6%96%B0%E9%97%BB/1"], ["例子.example/"]),
        ("a.example/1/2/3/4/5/6/7/8/9", ["a.example/1/2/3/4/5/6/7/8/9/0"], ["a.example/1/2"]),
        ("url\na.example/x,y", ["a.example/x,y"], ["a.example/x"]),
        ("93.184.216.34", ["http://93.184.216.34:8080/a"], ["http://93.184.216.3/"]),
        (".cn", ["a.cn"], ["cn.example"]),
    ],
)
def test_an_entry_blocks_no_more_than_it_says(blocked, entry, hits, misses):
    assert blocked(entry, hits + misses) == hits


def test_a_csv_file_of_urls_needs_no_header(blocked):
    assert blocked(f"{SPAM},spam\n{JUNK},ads\n", name="list.csv") == [SPAM, JUNK]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("casino", "not a domain or a URL"),
        ("do not block good.example please", "not a domain or a URL"),
        ("10.0.0.0/8", "not a domain or a URL"),
        ("ads*.example", "wildcard"),
        ("/^ad[0-9]+\\./", "pattern"),
        ("||ads.", "Adblock pattern"),
        ("||a.example^$badfilter", "option 'badfilter'"),
        ("server=/good.example/192.0.2.1", "another DNS server"),
        ("address=/#/0.0.0.0", "not a domain or a URL"),
        ("a.example,b.example", "several domains"),
        ("https://a.example/x,spam", "one URL or several columns"),
    ],
)
def test_any_other_line_is_refused_with_its_place(blocked, line, reason):
    with pytest.raises(QuartzError, match=rf"list\.txt, line 2: .*{re.escape(reason)}"):
        blocked(f"# ours\n{line}\nspam.example\n")


def test_the_recipes_own_entries_are_checked(clean):
    with pytest.raises(QuartzError, match=r"sources\.s\.block_urls: 'a.example, b.example' is not"):
        clean(ESSAY, block_urls=["a.example, b.example"])


def test_a_run_counts_each_lists_entries_and_matches(tmp_path):
    (tmp_path / "ads.txt").write_text("||junk.example^\n||other.example^\ngood.example##.ad\n")
    for name in ("a", "b"):
        write_jsonl(tmp_path / f"pages/{name}.jsonl", [{"url": url, "text": ESSAY} for url in URLS])
    settings = {"block_lists": [str(tmp_path / "ads.txt")], "block_urls": ["spam.example", ".cn"]}
    smokyquartz.clean(tmp_path / "pages", tmp_path / "run", workers=1, progress=False, **settings)
    (facts,) = Run(tmp_path / "run").artifact("clean").facts["sources"].values()
    assert facts["removed"]["blocked_url"]["documents"] == 4
    assert facts["blocking"] == {
        "with_url": 10,
        "lists": [
            {"name": "ads.txt", "entries": 2, "ignored": 1, "documents": 2},
            {"name": "block_urls", "entries": 2, "ignored": 0, "documents": 2},
        ],
    }


def test_a_list_is_refused_where_no_record_has_a_url(tmp_path):
    write_jsonl(pages := tmp_path / "pages.jsonl", [{"address": SPAM, "text": ESSAY}])
    settings = {"block_urls": ["spam.example"], "workers": 1, "progress": False}
    with pytest.raises(QuartzError, match="no record has a URL"):
        smokyquartz.clean(pages, tmp_path / "run", **settings)
    assert not (tmp_path / "run/corpus").exists()
