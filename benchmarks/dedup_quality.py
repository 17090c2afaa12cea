"""How many made copies of real documents go, and how many half-shared pairs wrongly lose a member.

python benchmarks/dedup_quality.py DATA

It takes every document of 100 units or more. A copy has 1% of its units replaced at random places.
A half-shared pair is two texts of equal length with the same first half.
"""

import random
import re
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from measure import print_table, read_records

import smokyquartz
from smokyquartz.core.recipe import parse_recipe

# Split by this, a text has its units at the odd places.
UNIT = re.compile(r"([\u3400-\u9fff]|[^\W_\u3400-\u9fff]+)")
FEWEST_UNITS = 100  # so that 1% is a whole unit


def removed_rows(sources: dict[str, list[str]]) -> dict[str, set[int]]:
    """With default settings and no cleaning. Rows count from 0."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for source, texts in sources.items():
            pq.write_table(pa.table({"text": texts}), folder / f"{source}.parquet")
        tables = {source: {"path": f"{source}.parquet", "kind": "verbatim"} for source in sources}
        recipe = parse_recipe({"sources": tables}, folder)
        smokyquartz.build(recipe, folder / "run", until="dedup", progress=False)
        removed = pq.read_table(folder / "run/removed").to_pylist()
    return {name: {r["row"] - 1 for r in removed if r["source"] == name} for name in sources}


def changed(text: str, language: str, draw: random.Random) -> str:
    pieces = UNIT.split(text)
    places = range(1, len(pieces), 2)
    for place in draw.sample(places, round(len(places) / 100)):
        word = f"w{draw.getrandbits(30)}"
        pieces[place] = chr(draw.randrange(0x4E00, 0x9FA5)) if language == "zh" else word
    return "".join(pieces)


def half_shared(text: str, other: str) -> tuple[str, str]:
    """Two texts of as many units, whose first halves are the same."""
    a, b = UNIT.split(text), UNIT.split(other)
    size = min(len(a), len(b)) // 4 * 2
    return "".join(a[: 2 * size]), "".join([*a[:size], " ", *b[size : 2 * size]])


def measure(data: Path, language: str) -> list[str]:
    files = sorted(data.glob(f"corpus/{language}_*"))
    texts = [record["text"] for file in files for record in read_records(file)]
    natural = removed_rows({"all": texts})["all"]
    texts = [t for i, t in enumerate(texts) if i not in natural]
    texts = [text for text in texts if len(UNIT.findall(text)) >= FEWEST_UNITS]
    draw = random.Random(1)
    draw.shuffle(texts)
    copies = [changed(text, language, draw) for text in texts]
    gone = removed_rows({"originals": texts, "copies": copies})["copies"]
    firsts, seconds = map(list, zip(*map(half_shared, texts[::2], texts[1::2]), strict=True))
    lost = set.union(*removed_rows({"firsts": firsts, "seconds": seconds}).values())
    return [
        language,
        f"{len(gone) / len(texts):.2%} ({len(gone):,} of {len(texts):,})",
        f"{len(lost) / len(firsts):.2%} ({len(lost):,} of {len(firsts):,})",
    ]


if __name__ == "__main__":
    header = ["Language", "Copies with 1% changed that go", "Half-shared pairs that lose a member"]
    print_table(header, [measure(Path(sys.argv[1]), language) for language in ("en", "zh")])
