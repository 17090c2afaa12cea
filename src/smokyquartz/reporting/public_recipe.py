"""A recipe as it may be published: with no credentials, and no place on anyone's machine."""

import re
from pathlib import PurePath
from typing import Any

from smokyquartz.recipe import Recipe
from smokyquartz.sources import remote
from smokyquartz.store.files import Json

_OUTSIDE = re.compile(r"/|~[^/]*/|file://|local://|(.*/)?\.\./")  # the recipe's own folder
_CHAIN = re.compile(r"::(?=[\w+.-]+:[/:]|[^@]*$)")  # one file system inside another
_SIGNATURE = re.compile(r"[?#][^/]*=.*")  # `remote.public` leaves it where `?` may be a glob
# A folder in a URL that looks random, as in a link that is shared by its secret. A commit does not.
_TOKEN = re.compile(
    r"(?<=[^/]/)(?![0-9a-f]{40}/)[^/]*?"
    r"((?=[a-z]*\d+[a-z]+\d)[a-z\d]{12}|[a-z]{24}|[0-9a-f]{4}(-[0-9a-f]{4}){3})[^/]*(?=/)",
    re.IGNORECASE,
)


def public_recipe(recipe: Recipe) -> Json:
    """The keys that its author set."""
    tables: Json = _public_value(recipe.model_dump(exclude_unset=True, exclude_none=True))
    return tables


def public_place(text: str) -> str:
    """Any other text stays as it is, so no list of the keys that hold paths can be incomplete."""
    if remote.is_url(text):
        if len(links := _CHAIN.split(text)) > 1:
            return "::".join(map(public_place, links))
        text = _TOKEN.sub("…", _SIGNATURE.sub("", remote.public(text)))
    return f"…/{PurePath(text).name}" if _OUTSIDE.match(text) else text


def _public_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {public_place(key): _public_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_public_value, value)]
    return public_place(value) if isinstance(value, str) else value
