"""Load and validate a whole recipe, with errors that name the key at fault."""

import tomllib
from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr, ValidationError, model_validator
from pydantic_core import ErrorDetails

from smokyquartz.core.errors import QuartzError, suggestion
from smokyquartz.core.locate import user_path
from smokyquartz.core.recipe.data import (
    TOKENIZER_PARTS,
    DedupConfig,
    IndexConfig,
    Name,
    QualityConfig,
    SourceCleaningConfig,
    SourceDedupConfig,
    SourceReadingConfig,
    TokenizerConfig,
    ValidationConfig,
)
from smokyquartz.core.recipe.training import EvaluateConfig, TrainingConfig

_MAX_RECIPE_BYTES = 16 * 2**20
_MAX_DEPTH = 8  # no valid recipe nests its tables and lists deeper
_TABLE_HINTS = {
    "sources": ", with the source's name in its heading: [sources.NAME]",
    "model": ". A model to continue training goes under [model], as start",
}


class Source(SourceReadingConfig, SourceCleaningConfig, SourceDedupConfig):
    """`[sources.NAME]`: one corpus, with how it is read, cleaned and deduplicated."""

    group: Name | None = None
    license: str | None = None


class Recipe(TrainingConfig):
    """A validated recipe: all that a build makes. `load_recipe` and `parse_recipe` return one."""

    sources: Annotated[dict[Name, Source], Field(min_length=1)]
    quality: QualityConfig | None = None
    dedup: DedupConfig = DedupConfig()
    decontaminate: list[str] = []  # tasks whose items no kept document may hold
    validation: ValidationConfig = ValidationConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    index: IndexConfig = IndexConfig()

    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    @property
    def folder(self) -> Path:
        """The folder that the recipe's paths are relative to."""
        return self._folder

    @property
    def groups(self) -> dict[str, str]:
        """Each source's group."""
        return {name: source.group or name for name, source in self.sources.items()}

    @property
    def token_budgets(self) -> dict[str, int]:
        """How many tokens to learn for each part. A starting model gets only those asked for."""
        given = self.tokenizer.model_fields_set if self.model.start else TOKENIZER_PARTS
        return {part: getattr(self.tokenizer, part) * (part in given) for part in TOKENIZER_PARTS}

    @property
    def learns_tokens(self) -> bool:
        """Whether the tokenizer depends on the corpus, by being trained or extended on it."""
        return any(self.token_budgets.values()) if self.model.start else self.tokenizer.path is None

    @model_validator(mode="after")
    def _check_mixes(self) -> Self:
        for number, phase in enumerate(self.phases):
            changes = {f".changes[{index}]": change for index, change in enumerate(phase.changes)}
            for key, table in {"": phase, **changes}.items():
                _check_mix(f"phases[{number}]{key}.mix", table.mix or {}, self.groups)
                _check_within(f"phases[{number}]{key}.within", table.within or {}, self.groups)
        return self

    @model_validator(mode="after")
    def _check_added_tokens(self) -> Self:
        if self.model.start and self.phases[0].trainable == "lora" and self.learns_tokens:
            raise ValueError(
                "phases[0].trainable: the tokens that [tokenizer] adds need their embeddings "
                'trained. Write "lora+embeddings".'
            )
        return self


def load_recipe(path: str | PathLike[str]) -> Recipe:
    """Read and check a recipe file."""
    path = user_path(path)
    if path.is_dir():
        raise QuartzError(
            f"{path} is a folder. Give a recipe, the TOML file that `quartz init` writes for your "
            "files. A run's folder goes after --out."
        )
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_RECIPE_BYTES + 1)
        if len(content) > _MAX_RECIPE_BYTES:
            raise QuartzError(f"{path} has over 16 MB. Give a recipe: `quartz init` writes one.")
        tables = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise QuartzError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise QuartzError(f"The recipe {path} is not UTF-8. Save it as UTF-8.") from error
    except RecursionError:
        raise QuartzError(f"The recipe {path} nests its lists or tables too deeply.") from None
    except ValueError as error:
        raise QuartzError(f"The recipe {path} is not valid TOML: {error}.") from error
    return parse_recipe(tables, path.parent, str(path))


def parse_recipe(
    tables: Mapping[str, Any], folder: str | PathLike[str], title: str = "the recipe"
) -> Recipe:
    """Check a recipe that is given as nested tables, with paths relative to `folder`."""
    try:
        recipe = Recipe.model_validate(tables := _as_toml(tables))
    except ValidationError as error:
        # A value that may have several types has an error for each, so group them by key.
        messages: dict[str, list[str]] = {}
        for details in error.errors():
            messages.setdefault(_error_key(details, tables), []).append(_error_message(details))
        lines = [f"{key}{key and ': '}{', or '.join(reasons)}" for key, reasons in messages.items()]
        raise QuartzError(f"In {title}, " + "\n  ".join(lines)) from None
    recipe._folder = user_path(folder).absolute()
    return recipe


def _as_toml(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """Turn the paths and tuples of tables that were written in Python into strings and lists."""
    if depth and isinstance(value, Mapping):
        return {key: _as_toml(inner, depth - 1) for key, inner in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_as_toml(inner, depth - 1) for inner in value]
    return fspath(value) if isinstance(value, PathLike) else value


def _check_mix(key: str, mix: Mapping[str, float], groups: Mapping[str, str]) -> None:
    known = dict.fromkeys([*groups.values(), *groups])
    for name in mix:
        if name not in known:
            raise ValueError(f"{key}: no group or source is '{name}'. {suggestion(name, known)}")
        if name not in groups.values() and groups[name] in mix:
            raise ValueError(
                f"{key}: '{name}' is in the group '{groups[name]}', which has a weight too. "
                f"For its share of that group, write within = {{ {name} = 0.6 }}."
            )


def _check_within(key: str, within: Mapping[str, float], groups: Mapping[str, str]) -> None:
    for name in within:
        if name not in groups:
            raise ValueError(f"{key}: no source is '{name}'. {suggestion(name, groups)}")
        members = [source for source, group in groups.items() if group == groups[name]]
        total = round(sum(within.get(source, 0) for source in members), 6)
        if total > 1 or (total < 1 and all(source in within for source in members)):
            raise ValueError(f"{key}: the shares in '{groups[name]}' add up to {total}, not 1")


def _error_key(details: ErrorDetails, tables: Any) -> str:
    """Return an error's key as the user wrote it, without the type names that pydantic adds."""
    key = ""
    for step in details["loc"]:
        if isinstance(step, int):
            key, tables = f"{key}[{step}]", tables[step]
        elif isinstance(tables, Mapping) and step in tables:
            key, tables = f"{key}.{step}", tables[step]
    if details["type"] == "missing":
        key += f".{details['loc'][-1]}"
    return key.removeprefix(".")


def _error_message(details: ErrorDetails) -> str:
    if details["type"] == "missing":
        return "this key is required"
    if details["type"] == "value_error":
        return str(details["ctx"]["error"])
    if details["type"] == "model_type":  # pydantic's message names a Python class
        hint = _TABLE_HINTS.get(str(details["loc"][0]) if details["loc"] else "", "")
        return f"should be a table{hint} (not {details['input']!r})"
    is_table = details["type"] == "list_type" and isinstance(details["input"], dict)
    if is_table and details["loc"][-1] in ("phases", "changes"):
        return "should be a list of tables. In TOML, put its heading in [[double brackets]]"
    return f"{details['msg'].removeprefix('Input ')} (not {details['input']!r})"
