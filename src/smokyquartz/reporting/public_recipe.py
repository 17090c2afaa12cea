"""A recipe as it may be published: with no credentials, and no place that is anyone's own."""

import re
from pathlib import PurePath
from typing import Any

from smokyquartz.recipe import Recipe
from smokyquartz.sources import remote
from smokyquartz.store.files import Json

_OUTSIDE = re.compile(r"/|~[^/]*/|(.*/)?\.\./")  # the recipe's own folder
_CHAIN = re.compile(r"::(?=[\w+.-]+:[/:]|[^@]*$)")  # one file system inside another
_SIGNATURE = re.compile(r"[?#][^/]*=.*")  # `remote.public` leaves it where `?` may be a glob
# The Hub asks for a token. Anywhere else, the host or a folder may be a shared link's secret.
_HUB = ("hf://", "https://huggingface.co/")


def public_recipe(recipe: Recipe) -> Json:
    """The keys that its author set."""
    tables: Json = _public_value(recipe.model_dump(exclude_unset=True, exclude_none=True))
    return tables


def public_place(text: str) -> str:
    """Any other text stays as it is, so no list of the keys that hold paths can be incomplete."""
    if not remote.is_url(text):
        return f"…/{PurePath(text).name}" if _OUTSIDE.match(text) else text
    if len(links := _CHAIN.split(text)) > 1:
        return "::".join(map(public_place, links))
    url = _SIGNATURE.sub("", remote.public(text))
    if url.startswith(_HUB):
        return url
    # With no suffix, the last part is a folder. With no slash before it, it is a host.
    file = re.search(r"://.*/([^/]*[.*][^/]*)$", url)
    return f"…/{file[1]}" if file else "…"


def _public_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            public_place(key): item if _is_licence(key, item) else _public_value(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [*map(_public_value, value)]
    return public_place(value) if isinstance(value, str) else value


def _is_licence(key: str, value: object) -> bool:
    """It is written to be published, and is often a URL."""
    return key == "license" and isinstance(value, str)
