"""Train a tokenizer with no recipe, see how one splits a text, and compare several."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from smokyquartz.api.build import Build, build
from smokyquartz.api.inputs import Inputs, resolve_sources
from smokyquartz.core.locate import user_path
from smokyquartz.core.recipe import parse_recipe
from smokyquartz.data.readers.sample import sample_source
from smokyquartz.tokens.tokenizer.engine import Tokenizer, find_tokenizer

_SAMPLE_RECORDS, _SAMPLE_BYTES = 5000, 8 * 2**20  # of each source, to compare on


@dataclass(frozen=True)
class Tokenization:
    """The tokens of one text."""

    ids: list[int]
    tokens: list[str]  # a byte that is only part of a character reads as `\xe4`
    bytes_per_token: float


@dataclass(frozen=True)
class TokenizerComparison:
    """The compression of several tokenizers on the same samples."""

    vocabularies: dict[str, int]  # by tokenizer
    sampled_bytes: dict[str, int]  # by source
    bytes_per_token: dict[str, dict[str, float]]  # by source and then tokenizer


def train_tokenizer(
    inputs: Inputs,
    out: str | PathLike[str],
    *,
    english: int | None = None,
    chinese: int | None = None,
    code: int | None = None,
    code_inputs: Inputs = None,
    hub: str | Sequence[str] | None = None,
    workers: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Build:
    """Clean `inputs` as `clean` does, and learn `tokenizer/` in the run folder `out` from them.

    The budgets default to the paper's. `code_inputs` are read as code whatever their layout shows.
    """
    budgets = {"english": english, "chinese": chinese, "code": code}
    with ExitStack() as stack:
        sources = stack.enter_context(resolve_sources(inputs, hub, settings, user_path(out)))
        if code_inputs is not None:
            code_sources = resolve_sources(
                code_inputs, None, settings | {"kind": "code"}, user_path(out), by_folder=True
            )
            sources |= {
                f"{name} (code)": s for name, s in stack.enter_context(code_sources).items()
            }
        tables = {
            "sources": sources,
            "tokenizer": {part: size for part, size in budgets.items() if size is not None},
        }
        recipe = parse_recipe(tables, Path.cwd(), "the settings")
        return build(recipe, out, until="tokenizer", workers=workers, progress=progress)


def split_text(tokenizer: str | PathLike[str], text: str) -> Tokenization:
    """Tokenize `text`. `tokenizer` is a run, a folder, a `tokenizer.json` or a Hub name."""
    loaded = _load_tokenizer(tokenizer)
    ids = loaded.encode(text)
    tokens = [loaded.token_bytes(n).decode(errors="backslashreplace") for n in ids]
    return Tokenization(ids, tokens, len(text.encode()) / max(len(ids), 1))


def compare_tokenizers(
    tokenizers: Sequence[str | PathLike[str]],
    inputs: Inputs,
    *,
    hub: str | Sequence[str] | None = None,
    **settings: Any,
) -> TokenizerComparison:
    """Measure bytes per token on a random sample of each input. More is better."""
    loaded = {str(name): _load_tokenizer(name) for name in tokenizers}
    sizes, compression = {}, {}
    with resolve_sources(inputs, hub, settings, max_records=_SAMPLE_RECORDS) as sources:
        recipe = parse_recipe({"sources": sources}, Path.cwd(), "the settings")
        for name, source in recipe.sources.items():
            sample = sample_source(name, source, recipe.folder, _SAMPLE_RECORDS, _SAMPLE_BYTES)
            texts = sample.records["text"].to_pylist()
            size = sizes[name] = sum(len(text.encode()) for text in texts)
            compression[name] = {
                label: size / max(len(tokenizer.encode_batch(texts)[0]), 1)
                for label, tokenizer in loaded.items()
            }
    return TokenizerComparison(
        {label: t.vocab_size for label, t in loaded.items()}, sizes, compression
    )


def _load_tokenizer(name: str | PathLike[str]) -> Tokenizer:
    return Tokenizer(find_tokenizer(str(name), Path.cwd()))
