"""Redact a recipe for publication: credentials, private paths and URLs, and personal data."""

import re
from pathlib import PurePath
from typing import Any

from smokyquartz.core.amounts import pluralize
from smokyquartz.core.recipe import Recipe
from smokyquartz.core.store.facts import Json
from smokyquartz.data.cleaning.redaction import mask_name
from smokyquartz.data.readers import remote
from smokyquartz.lineage.private_names import OUTSIDE_PATH

_URL_CHAIN = re.compile(r"::(?=[\w+.-]+:[/:]|[^@]*$)")  # between the links of an fsspec chain
_SIGNATURE = re.compile(r"[?#][^/]*=.*")  # a query string that `remote` kept as a possible glob
# The Hub asks for a token. Anywhere else, the host or a folder may be a shared link's secret.
_HUB_PREFIXES = ("hf://", "https://huggingface.co/")


def public_recipe(recipe: Recipe) -> Json:
    """Return the keys that the recipe's author set, with every path and URL redacted."""
    tables: Json = _redact(recipe.model_dump(exclude_unset=True, exclude_none=True))
    return tables


def shareable_recipe(recipe: Json) -> Json:
    """Mask the names and values of a `public_recipe`, and only count the URLs that it blocks.

    A run records the recipe without this step, since its source names have to match the run's.
    """
    sources = {
        name: source | {"block_urls": [f"… {pluralize(len(urls), 'URL')}"]}
        if (urls := source.get("block_urls"))
        else source
        for name, source in recipe["sources"].items()
    }
    tables: Json = _mask(recipe | {"sources": sources})
    return tables


def public_path(text: str) -> str:
    """Cut an outside path or a URL to its file name, and return any other text unchanged.

    It can therefore be applied to every string, with no list of the keys that hold paths.
    """
    if not remote.is_url(text):
        return f"…/{PurePath(text).name}" if OUTSIDE_PATH.match(text) else text
    if len(links := _URL_CHAIN.split(text)) > 1:
        return "::".join(map(public_path, links))
    url = _SIGNATURE.sub("", remote.redact_url(text))
    if url.startswith(_HUB_PREFIXES):
        return url
    # With no suffix, the last part is a folder. With no slash before it, it is a host.
    file = re.search(r"://.*/([^/]*[.*][^/]*)$", url)
    return f"…/{file[1]}" if file else "…"


def _redact(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            public_path(key): item if _is_licence(key, item) else _redact(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [*map(_redact, value)]
    return public_path(value) if isinstance(value, str) else value


def _mask(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_mask, value)]
    if not isinstance(value, dict):
        return mask_name(value) if isinstance(value, str) else value
    table: Json = {}
    for key, item in value.items():
        name = mask_name(key)
        table[f"{name} {len(table) + 1}" if name in table else name] = _mask(item)
    return table


def _is_licence(key: str, value: object) -> bool:
    """Tell whether this is a licence, which is often a URL but is meant to be published."""
    return key == "license" and isinstance(value, str)
