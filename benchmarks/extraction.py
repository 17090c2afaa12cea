"""Main-text extraction beside trafilatura: F1 on unseen sites, speed, and what comes out intact.

    python benchmarks/extraction.py DATA PEERS_PYTHON [FOLDS]

It needs LightGBM. The shipped model is fitted on `news` and `wcxb`, so those are cross-validated by
site: each page is extracted by a model fitted without its site. `daniel` and `markup` are never
fitted on, and are extracted by the shipped model, `daniel` without the sites that were fitted on.
F1 is of 4-grams of units, and is the mean over pages.

trafilatura has its defaults. "Then cleaned" counts a page that a rule removes as 0, and is without
the `spam` rule. Most references leave out the headline, which we always keep, and the sets disagree
on whether a forum's names, dates and comments are main text.

A code block is intact if it keeps its lines and indentation, and a cell if it is one of a pipe
table. Only those in the reference count. Formulas must match llm-webkit's output, spaces aside.
"""

import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import cleaning_quality
import numpy as np
import pyarrow as pa
from measure import cpu_seconds, print_table, run_peer
from turbohtml import parse

from smokyquartz.core.recipe import Source
from smokyquartz.core.schema import RECORDS
from smokyquartz.data.cleaning.cleaner import Cleaner
from smokyquartz.data.extraction.extractor import Extraction, extract_page

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))
from fit_extraction import fit, make_examples
from reference_pages import FITTED_SETS, fold_of, read_set, site_of


def f1_scores(texts: list[str], pages: list[dict]) -> np.ndarray:
    return cleaning_quality.f1_scores(texts, [page["main_text"] for page in pages])


def trafilatura(python: Path, pages: list[dict], output_format: str) -> dict:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump([page["html"] for page in pages], file)
        file.flush()
        script = Path(__file__).with_name("extraction_peer.py")
        return run_peer(python, script, file.name, output_format)


def cross_validate(pages: list[dict], folds: int) -> list[Extraction]:
    examples = make_examples(pages)
    models = [
        fit([example for example in examples if fold_of(example.site, folds, "cv") != fold])
        for fold in range(folds)
    ]
    return [extract_page(p["html"], models[fold_of(site_of(p), folds, "cv")]) for p in pages]


def cleaned(extractions: list[Extraction]) -> list[str]:
    """What default cleaning leaves of each page, which is nothing if a rule removes it."""
    rows = [
        {"id": str(row), "row": row, "meta": "{}", "kind": "web", **extraction._asdict()}
        for row, extraction in enumerate(extractions)
    ]
    cleaner = Cleaner("pages", Source(path="pages"), Path())
    kept = cleaner.clean(pa.RecordBatch.from_pylist(rows, RECORDS)).kept
    texts = dict(zip(kept["row"].to_pylist(), kept["text"].to_pylist(), strict=True))
    return [texts.get(row, "") for row in range(len(rows))]


def accuracy(pages: list[dict], columns: dict[str, list[str]]) -> None:
    scores = [f1_scores(texts, pages) for texts in columns.values()]
    groups: dict[tuple[str, str], list[int]] = {}
    for index, page in enumerate(pages):
        if page["set"] != "markup":
            groups.setdefault((page["set"], ""), []).append(index)
        if page["set"] in FITTED_SETS:
            groups.setdefault((page["set"], f"{page['language']} {page['type']}"), []).append(index)
    rows = []
    for (name, part), chosen in sorted(groups.items()):
        lead = (scores[1] - scores[0])[chosen]
        error = 1.96 * lead.std() / len(chosen) ** 0.5
        means = [f"{column[chosen].mean():.3f}" for column in scores]
        rows.append([name, part or "all", len(chosen), *means, f"{lead.mean():+.3f} ± {error:.3f}"])
    print_table(["Set", "Part", "Pages", *columns, "Lead, 95%"], rows)


def source_items(html: str) -> dict[str, list[str]]:
    """Read a page's code, TeX and cells of data tables from its DOM, without the extractor."""
    document = parse(html)
    tex = document.select('annotation[encoding="application/x-tex"], script[type^="math/tex"]')
    # Stack Exchange wraps each comment in a pair of formulas that show nothing.
    tex = [element for element in tex if element.text not in (r"\begingroup", r"\endgroup")]
    formulas = [re.sub(r"^\{\\\w+style (.*)\}$", r"\1", e.text.strip(), flags=re.S) for e in tex]
    document.remove("script, style, button, svg, pre .linenos, pre .language-id")
    for line in document.select("pre div:not(:has(div))"):  # a browser ends the line there
        line.insert_adjacent_html("afterend", "&#10;")
    for line_break in document.select("br"):
        line_break.insert_adjacent_html("afterend", "&#10;")
    code = [unnumbered(element.text) for element in document.select("pre:not(:has(pre))")]
    cells = document.select("table:has(th):not(:has(table, pre)) :is(td, th):not(:has(math))")
    return {
        "code blocks": [text for text in code if re.search("[A-Za-z]", text)],
        "formulas": [text for text in formulas if text],
        "table cells": [cell.text for cell in cells if cell.text.strip()],
    }


def unnumbered(code: str) -> str:
    lines = [(str(n), line) for n, line in enumerate(filter(None, code.split("\n")), 1)]
    if len(lines) > 1 and all(line.startswith(number) for number, line in lines):
        return "\n".join(line.removeprefix(number) for number, line in lines)
    return code


def letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text)


def is_intact(kind: str, item: str, text: str) -> bool:
    """Code has its lines and indentation, TeX is verbatim, and a cell is one of a table's row."""
    if kind == "code blocks":
        wanted, found = (
            "\n".join(line.rstrip() for line in t.replace("\xa0", " ").split("\n") if line.strip())
            for t in (item, text)
        )
        return f"\n{wanted}\n" in f"\n{found}\n"
    if kind == "formulas":
        return "".join(item.split()) in "".join(text.split())
    rows = (line for line in text.split("\n") if "|" in line)
    return letters(item) in {letters(cell) for row in rows for cell in re.split(r"(?<!\\)\|", row)}


def fidelity(pages: list[dict], columns: dict[str, list[str]]) -> None:
    """Count the references' code blocks, formulas and table cells that come out intact."""
    totals, intact = Counter[str](), Counter[tuple[str, str]]()
    for index, page in enumerate(pages):
        reference = letters(page["main_text"])
        found = source_items(page["html"])
        if page["type"] == "math":  # its reference has the TeX, however the page holds it
            delimited = re.findall(r"\$\$(.+?)\$\$|\$([^$\n]+)\$", page["main_text"], re.S)
            found["formulas"] = [display or inline for display, inline in delimited]
        for kind, items in found.items():
            for item in items:
                if kind == "formulas" or (len(key := letters(item)) >= 4 and key in reference):
                    totals[kind] += 1
                    for name, texts in columns.items():
                        intact[kind, name] += is_intact(kind, item, texts[index])
    rows = [
        [kind, total, *(f"{intact[kind, name] / total:.1%}" for name in columns)]
        for kind, total in sorted(totals.items())
    ]
    print_table(["Intact", "Items", *columns], rows)


def main(data: Path, peers: Path, folds: int) -> None:
    fitted, checked = (
        [page | {"set": name} for name in names for page in read_set(data, name)]
        for names in (FITTED_SETS, ("daniel", "markup"))
    )
    sites = set(map(site_of, fitted))
    checked = [page for page in checked if page["set"] == "markup" or site_of(page) not in sites]
    pages = fitted + checked
    extractions = cross_validate(fitted, folds) + [extract_page(page["html"]) for page in checked]
    ours = [extraction.main_text for extraction in extractions]
    peer = trafilatura(peers, pages, "txt")
    seconds = cpu_seconds(lambda: [extract_page(page["html"]).main_text for page in pages], 1)
    name = f"trafilatura {peer['version']}"
    accuracy(
        pages, {name: peer["texts"], "Smoky Quartz": ours, "then cleaned": cleaned(extractions)}
    )
    speeds = [f"{len(pages) / spent:.0f}" for spent in (peer["seconds"], seconds)]
    row = ["Pages per CPU-second", *speeds, f"{peer['seconds'] / seconds:.1f}x"]
    print_table(["", name, "Smoky Quartz", "Speed-up"], [row])
    markdown = trafilatura(peers, pages, "markdown")["texts"]
    whole = [extraction.text for extraction in extractions]
    fidelity(pages, {name: markdown, "Smoky Quartz": ours, "before blocks are chosen": whole})


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 8)
