"""Make large inputs of several shapes from Debian's packages, on which nothing here was tuned.

apt-get download $(python benchmarks/shapes.py)
for deb in *.deb; do dpkg -x "$deb" "unpacked/${deb%%_*}"; done
python benchmarks/shapes.py unpacked SHAPES
"""

import gzip
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import orjson
from measure import megabytes, print_table
from resiliparse.extract.html2text import extract_plain_text

# For each language, the packages of Debian 12 and which of their files to take.
PACKAGES = {
    "zh": {
        "debian-faq-zh-cn debian-reference-zh-cn debian-reference-zh-tw gimp-help-zh-cn "
        "kicad-doc-zh libreoffice-help-zh-cn libreoffice-help-zh-tw maint-guide-zh-cn "
        "maint-guide-zh-tw": r".*\.html",
        "debian-handbook": r".*/zh-../.*\.html",
        "fortunes-zh": r".*/(chinese|song100|tang300)",
        "linux-doc-6.1": r".*/zh_../.*\.rst\.txt",
        "manpages-zh": r".*/man\d/.*\.gz",
    },
    "en": {
        "cppreference-doc-en-html erlang-doc git-doc libboost1.81-doc libreoffice-help-en-us "
        "openjdk-17-doc postgresql-doc-15 python-django-doc python-scipy-doc python3.11-doc "
        "racket-doc sqlite3-doc": r".*\.html",
        "debian-handbook": r".*/en-US/.*\.html",
        "dict-foldoc dict-gcide dict-wn": r".*\.dz",
        "linux-doc-6.1": r"(?!.*/translations/).*\.rst\.txt",
        "manpages-dev": r".*/man\d/.*\.gz",
        "perl-doc": r".*\.pod",
    },
    "code": {
        "golang-1.19-src": r".*\.(go|s)",
        "libboost1.81-dev": r".*\.[hi]pp",
        "openjdk-17-source": r".*\.zip",
    },
}
TINY_FILES = 20_000
PAGE_CHARACTERS = 8_000  # a dictionary is one file, which is cut into pages
TINY_CHARACTERS = 600
LONG_CHARACTERS = 10_000_000


def joined(texts: Iterable[str], characters: int) -> Iterator[str]:
    """Neighbours run together until they are this long."""
    held, size = [], 0
    for text in texts:
        held.append(text)
        if (size := size + len(text)) >= characters:
            yield "\n\n".join(held)
            held, size = [], 0
    yield "\n\n".join(held)


def texts_in(path: Path) -> Iterable[str]:
    if path.suffix == ".zip":
        archive = zipfile.ZipFile(path)
        return [archive.read(name).decode() for name in archive.namelist()]
    data = path.read_bytes()
    text = (gzip.decompress(data) if path.suffix in (".gz", ".dz") else data).decode(
        errors="ignore"
    )
    if path.suffix == ".dz":
        return joined(re.split(r"\n+(?=\S)", text), PAGE_CHARACTERS)
    if path.name == "chinese":
        return text.split("\n%\n")
    return [extract_plain_text(text) if path.suffix == ".html" else text]


def documents(unpacked: Path, language: str) -> list[str]:
    return [
        text
        for names, pattern in PACKAGES[language].items()
        for name in names.split()
        for path in sorted((unpacked / name).rglob("*"))
        if re.fullmatch(pattern, str(path)) and path.is_file() and not path.is_symlink()
        for text in texts_in(path)
        if text.strip()
    ]


def write_lines(path: Path, prose: Iterable[str] = (), code: Iterable[str] = ()) -> list[object]:
    """Code is laid out as The Stack's is, so that each record shows its own kind."""
    records = [{"text": text} for text in prose]
    records += [{"content": text, "max_stars_repo_path": ""} for text in code]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.writelines(orjson.dumps(record) + b"\n" for record in records)
    size = megabytes(record.get("text") or record["content"] for record in records)
    return [f"{path.parent.name}/{path.name}", f"{len(records):,}", f"{size:.0f}"]


def write_tiny_files(folder: Path, paragraphs: list[str]) -> list[object]:
    texts = list(joined(paragraphs, TINY_CHARACTERS))
    texts = list(islice(texts, 0, None, len(texts) // TINY_FILES))[:TINY_FILES]
    for number, text in enumerate(texts):
        (path := folder / f"{number // 1000}/{number}.txt").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(text, "utf-8")
    return [f"{folder.name}/", f"{len(texts):,}", f"{megabytes(texts):.0f}"]


def main(unpacked: Path, out: Path) -> None:
    zh, en, code = (documents(unpacked, language) for language in PACKAGES)
    paragraphs = [each for text in zh + en for each in text.split("\n\n") if each.strip()]
    rows = [
        write_lines(out / "mixed/zh.jsonl", zh),
        write_lines(out / "mixed/en.jsonl", en),
        write_lines(out / "mixed/code.jsonl", code=code),
        write_lines(out / "huge/all.jsonl", zh + en, code),
        write_lines(out / "long/prose.jsonl", joined(zh + en, LONG_CHARACTERS)),
        write_lines(out / "short/prose.jsonl", paragraphs),
        write_tiny_files(out / "files", paragraphs),
    ]
    print_table(["shape", "documents", "MB of text"], rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        main(Path(sys.argv[1]), Path(sys.argv[2]))
    else:
        print(*sorted({n for each in PACKAGES.values() for names in each for n in names.split()}))
