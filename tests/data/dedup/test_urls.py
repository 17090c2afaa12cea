"""Which URLs name the same page."""

import pytest

from smokyquartz.data.dedup.urls import normalise_url

PAGE = "https://example.com/wiki/春天?a=1&b=2"


@pytest.mark.parametrize(
    "url",
    [
        "HTTP://WWW.Example.COM:80/wiki/春天/?a=1&b=2",
        "example.com/wiki/%E6%98%A5%e5%a4%a9?b=2&a=1",
        " //user@example.com.:443/wiki/春天?a=1&&b=2#section\n",
        "https://example.com/wiki/春天?utm_source=x&a=1&fbclid=y&b=2&spm=1.2&UTM_term",
    ],
)
def test_spellings_of_one_page_are_equal(url):
    assert normalise_url(url) == normalise_url(PAGE)


def test_different_pages_stay_different():
    urls = [
        PAGE,
        "https://example.com/wiki/春天",
        "https://example.com/Wiki/春天",
        "https://example.com/wiki/春天?a=1&b=3",
        "https://example.com/wiki/春天?a=1%26b=2",
        "https://example.com/wiki/春天?a=1&a=2",
        "https://example.com/wiki/春天?a=2&a=1",
        "https://example.com/wiki/春天?spmid=1",
        "https://example.com:8080/wiki/春天",
        "https://zh.example.com/wiki/春天",
        "https://example.com/wiki/%B4%BA%CC%EC",  # two words in GBK
        "https://example.com/wiki/%C7%EF%CC%EC",
        "https://example.com/app#/page/1",
        "https://example.com/app#!page/2",
        "https://example.com/app#/page/3",
    ]
    assert len({*map(normalise_url, urls)} - {None}) == len(urls)


@pytest.mark.parametrize(
    "url",
    [
        *["", "None", "N/A", "http://", "https://example.com", "https://example.com/"],
        *["https://example.com//?utm_source=x", "https://example.com/?p=1"],
        *["https://example.com/user/<PHONE>", "https://[bad/path", "file:///data/a.txt"],
        pytest.param("a." * 500_000, id="dots"),
    ],
)
def test_what_names_no_single_page_matches_nothing(url):
    assert normalise_url(url) is None
