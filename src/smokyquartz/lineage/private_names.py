"""Mask the file names, paths and block lists' entries in the records of a run that is copied."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from smokyquartz.core.recipe import Source
from smokyquartz.core.store.cache_key import CacheKey
from smokyquartz.core.store.facts import Json
from smokyquartz.data.cleaning.redaction import mask_names

_HIDDEN = "hidden-"
_BLOCK_URLS = "block_urls"
_FILE_SETTINGS = ("block_lists", "functions", "function_files")
OUTSIDE_PATH = re.compile(r"/|~[^/]*/|(.*/)?\.\./")  # matches a path outside the recipe's folder
_FOLDERS_IN_TEXT = re.compile(r"(?:(?<![^\s'\"(=])|\w+://[^/\s]*)(?:/[^/\s]+)*/(?=\S)")
# Names are masked between these, so that a file's name is masked alike in an id and in a path.
_SEPARATORS = re.compile(r"([/!]|:\d+$)")
_DIGEST = re.compile(r"[0-9a-f]{16,}(?:\.\d+)?")


class NameMasker:
    """Masks personal data in names. Names that differ still do, by a salted hash.

    A name that contains one of `keep` is left as it is.
    """

    def __init__(self, keep: Iterable[str] = ()) -> None:
        self._salt, self._keep = secrets.token_bytes(16), [*keep]
        self._masked: dict[str, str] = {}  # by piece of a name

    def names(self, names: Iterable[str]) -> list[str]:
        """Mask file names, paths or ids."""
        split = [_SEPARATORS.split(name) for name in names]
        new = [*{piece for pieces in split for piece in pieces[::2] if piece not in self._masked}]
        for piece, masked in zip(new, mask_names(new) if new else [], strict=True):
            if masked == piece or _DIGEST.fullmatch(piece) or any(k in piece for k in self._keep):
                self._masked[piece] = piece
            else:
                tag = hmac.digest(self._salt, piece.encode(errors="replace"), "sha256").hex()[:8]
                self._masked[piece] = f"{tag}~{masked}"
        return ["".join(self._masked.get(piece, piece) for piece in pieces) for pieces in split]

    def column(self, values: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """Mask a column of file names or ids, each distinct file only once."""
        values = values.cast(pa.string())
        files = pc.replace_substring_regex(values, r":\d+$", "")
        distinct = files.unique().drop_null()
        if (masked := pa.array(self.names(distinct.to_pylist()), pa.string())).equals(distinct):
            return values
        rows = pc.replace_substring_regex(values, r"(?s)^.*?(:\d+)?$", r"\1")
        return pc.binary_join_element_wise(masked.take(pc.index_in(files, distinct)), rows, "")

    def json(self, value: Any) -> Any:
        """Mask every string of a JSON value, and cut absolute paths and URLs to their last part."""
        strings = [*{*_strings(value)}]
        shortened = (_FOLDERS_IN_TEXT.sub("…/", text) for text in strings)
        return _map_strings(
            value, dict(zip(strings, self.names(shortened), strict=True)).__getitem__
        )

    def cache_key(self, key: CacheKey) -> CacheKey:
        """Mask a key, and put digests in place of blocked URLs and of paths outside the project."""
        hidden: dict[str, str] = {}

        def hide(settings: Json) -> Json:
            hidden.update(names := _hidden_values(settings))
            lists = [name for name in (_BLOCK_URLS, *_FILE_SETTINGS) if name in settings]
            return settings | {name: [_swap(v, names) for v in settings[name]] for name in lists}

        settings = hide(key.settings)
        if key.name == "clean":
            settings["sources"] = {name: hide(s) for name, s in settings["sources"].items()}
        inputs = {hidden.get(name, name): digest for name, digest in key.inputs.items()}
        return replace(key, settings=self.json(settings), inputs=self.json(inputs))


def reveal_source(key: CacheKey, name: str, source: Source) -> CacheKey:
    """Undo what a copy's clean key hides of one source, as far as the recipe has the same values.

    The recipe that comes with a copy may leave `block_urls` out.
    """
    if (settings := key.settings["sources"].get(name)) is None:
        return key
    given = {digest: value for value, digest in _hidden_values(source.key_settings).items()}
    lists = [setting for setting in (_BLOCK_URLS, *_FILE_SETTINGS) if setting in settings]
    settings = settings | {s: [_swap(value, given) for value in settings[s]] for s in lists}
    urls = settings.get(_BLOCK_URLS, ())
    if urls and not source.block_urls and all(url.startswith(_HIDDEN) for url in urls):
        del settings[_BLOCK_URLS]
    return replace(
        key,
        settings=key.settings | {"sources": key.settings["sources"] | {name: settings}},
        inputs={given.get(label, label): digest for label, digest in key.inputs.items()},
    )


def _hidden_values(settings: Json) -> dict[str, str]:
    """Map a source's blocked URLs and outside paths to the digests that stand for them."""
    files = [
        value.rpartition(":")[0] if name == "functions" else value
        for name in _FILE_SETTINGS
        for value in settings.get(name, ())
    ]
    return {
        value: _HIDDEN + hashlib.sha256(value.encode(errors="replace")).hexdigest()[:16]
        for value in [*settings.get(_BLOCK_URLS, ()), *filter(OUTSIDE_PATH.match, files)]
        if not value.startswith(_HIDDEN)
    }


def _swap(value: str, replacements: dict[str, str]) -> str:
    """Replace a value, or the file of a `file.py:function`."""
    file, colon, function = value.rpartition(":")
    return replacements.get(value) or f"{replacements.get(file, file)}{colon}{function}"


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
