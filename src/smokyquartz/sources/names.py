"""What a file's name says of it, and which files of a folder or an archive are corpus."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple


class FileType(NamedTuple):
    format: str | None  # None where the content must tell
    kind: str | None = None


_CODE = (
    "asm bash bat c cc cjs clj cmake cpp cs css cu cuh cxx d dart el elm erl ex exs f f90 fs go "
    "gradle groovy h hh hpp hs java jl js jsx kt kts less lisp lua m mjs ml mm nim pas php pl pm "
    "proto ps1 pxd py pyi pyx r rb rkt rs s scala scm scss sh sol sql sv svelte swift tcl toml ts "
    "tsx v vb vhdl vue yaml yml zig zsh"
)
_SUFFIXES = {
    FileType("json"): "json jsonl ndjson jsonlines",
    FileType("csv"): "csv",
    FileType("tsv"): "tsv tab",
    FileType("parquet"): "parquet pq",
    FileType("arrow"): "arrow arrows feather ipc",
    FileType("warc"): "warc wet",
    FileType("zip"): "zip",
    FileType("tar"): "tar tgz tbz2 txz tzst",
    FileType("html"): "html htm xhtml shtml",
    FileType("text", "wiki"): "md markdown mdx rst adoc",
    FileType("text", "paper"): "tex",
    FileType("code", "code"): _CODE,
    FileType(None): "txt text dat data xml",
}
_TYPES = {suffix: type_ for type_, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_TYPES[""] = FileType(None)

# As in `c4.json.gz` and `part.jsonl.001`.
_WRAPPING = re.compile(r"(\.(gz|gzip|zst|zstd|bz2|xz|[\d_-]+))+$")
_COMPRESSED = re.compile(r"\.(t?gz|t?zstd?|t?bz2|t?xz|zip|parquet)$")
_PAPERWORK = re.compile(
    r"(readme|licen[sc]e|copying|citation|changelog)([._-].*)?|_success|_(common_)?metadata"
    r"|(md5|sha\d+)sums?(\.txt)?|(dataset_infos?|dataset_dict|state|package)\.json"
)
_SETTINGS = ("toml", "yaml", "yml")
_DATA_FORMATS = {"json", "csv", "tsv", "parquet", "arrow", "warc", "zip", "tar"}


def as_text(name: str) -> str:
    """A name that is not UTF-8 on disk, with those bytes spelt out."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def _base(name: str) -> str:
    return _WRAPPING.sub("", name.rpartition("/")[2].rpartition("!")[2].lower())


@lru_cache(1)  # reading a file asks several times
def _suffix(name: str) -> str:
    _, dot, suffix = _base(name).rpartition(".")
    return suffix if dot else ""


def file_type(name: str) -> FileType:
    return _TYPES.get(_suffix(name), FileType(None))


def expansion(name: str) -> int:
    """Roughly how many times its own size a file's text is."""
    return 3 if _COMPRESSED.search(name.lower()) else 1


def is_hidden(name: str) -> bool:
    return name in ("__MACOSX", "__pycache__") or (name.startswith(".") and name not in (".", ".."))


class Chooser:
    """Knows from a tree's names whether it is a download of data or a repository of code."""

    def __init__(self, names: Sequence[str]) -> None:
        formats: Counter[str | None] = Counter()
        for suffix, count in Counter(map(_suffix, names)).items():
            if suffix in _TYPES and suffix not in _SETTINGS:
                formats[_TYPES[suffix].format] += count
        code, data = formats["code"], sum(formats[name] for name in _DATA_FORMATS)
        # A download often comes with a script or two.
        self._is_repository = code > 4 * data
        self._is_download = data > 0 and not self._is_repository

    def reason_to_skip(self, name: str) -> str | None:
        suffix = _suffix(name)
        if any(map(is_hidden, name.split("/"))):
            return "hidden"
        if self._is_download and _PAPERWORK.fullmatch(_base(name)):
            return "about the data, not of it"
        if suffix in _SETTINGS and not self._is_repository:  # the recipe, for one
            return "settings"
        if suffix not in _TYPES:
            return "of an unknown type"
        if self._is_repository and suffix in ("json", "csv", "tsv", "xml", "zip", "tar", "tgz"):
            return "data among source code"
        return None
