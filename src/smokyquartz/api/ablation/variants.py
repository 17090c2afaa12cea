"""Define the variants of an ablation, and apply each one's changes to the base recipe."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from smokyquartz.core.errors import QuartzError, suggestion
from smokyquartz.core.recipe import Recipe, parse_recipe
from smokyquartz.core.recipe.data import ConfigModel, SourceCleaningConfig
from smokyquartz.core.store.facts import Json
from smokyquartz.data.cleaning.cleaner import Cleaner

BASE = "base"
_LENGTHS = ("steps", "tokens", "epochs")  # a phase takes one of them
_FIXED = {
    "seed": "Every variant runs with the same seeds: give --seeds.",
    "validation": "Every variant is measured on the same text: change the recipe, or --held-out.",
    "evaluate": "Every variant is measured on the same tasks: change the recipe.",
}


class Variant(ConfigModel):
    """What one variant leaves out of the recipe, and which keys it sets."""

    without: str | list[str] = Field([])  # sources, groups, rules, edits, `dedup` or `cleaning`
    set: dict[str, Any] = Field({})  # values by their keys, as `model.layers` or in nested tables


def read_variants(file: Path) -> Json:
    try:
        return tomllib.loads(file.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise QuartzError(
            f"Cannot read the variants in {file} as TOML in UTF-8: {error}."
        ) from error


def collect_variants(
    without: Iterable[str], vary: Mapping[str, Sequence[object]], named: Mapping[str, Json]
) -> dict[str, Variant]:
    """Gather the variants of `--without`, `--set` and `--variants`, by name."""
    specs: dict[str, Json] = {f"without {names}": {"without": names} for names in without}
    for key, values in vary.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise QuartzError(f"{key}: give a list of the values to try (not {values!r}).")
        for value in values:
            literal = json.dumps(value, ensure_ascii=False, default=str)
            specs[f"{key} = {literal}"] = {"set": {key: value}}
    variants = {}
    for name, changes in (specs | dict(named)).items():
        try:
            variants[name] = Variant.model_validate(changes)
        except ValidationError as error:
            raise QuartzError(
                f"The variant '{name}' must be a table with `without`, a list of names, or `set`, "
                f"a table of keys and values: {error.errors()[0]['msg']}"
            ) from None
    if BASE in variants:
        raise QuartzError(f"'{BASE}' is the recipe itself. Give that variant another name.")
    if not variants:
        raise QuartzError("There is nothing to compare. Give --without, --set or --variants.")
    return variants


def apply_variant(base: Recipe, name: str, variant: Variant) -> Recipe:
    """Make a variant's recipe. `without` goes first, so that `set` can switch a rule back on."""
    tables = recipe_tables(base)
    listed = [variant.without] if isinstance(variant.without, str) else variant.without
    for omitted in (part.strip() for names in listed for part in names.split(",")):
        leave_out(omitted, base, tables)
    for key, value in variant.set.items():
        steps = re.sub(r"\[(\d+)\]", r".\1", key).split(".")
        if steps[0] in _FIXED:
            raise QuartzError(f"The variant '{name}' sets {key}. {_FIXED[steps[0]]}")
        try:
            _assign(tables, steps, value, key)
        except (AttributeError, TypeError):
            raise QuartzError(
                f"The variant '{name}' sets {key} inside phases or changes that it has replaced. "
                "Give those as a list of tables, whose names are strings."
            ) from None
    return parse_recipe(tables, base.folder, f"the variant '{name}'")


def recipe_tables(recipe: Recipe) -> Json:
    """Dump a recipe as the tables of its file, with one empty phase if it names none."""
    tables: Json = {"phases": [{}]} | recipe.model_dump(exclude_unset=True)
    return tables


def _assign(table: Json | list[Json], steps: Sequence[str], value: object, key: str) -> None:
    """Set a dotted key. A table is merged into what is there, and `*` matches every entry."""
    if not steps and isinstance(value, dict):
        for name, inner in value.items():
            _assign(table, [name], inner, key)
        return
    step, *deeper = steps
    if isinstance(table, list):
        for phase in _select_phases(table, step, key):
            if not deeper and not isinstance(value, dict):
                raise QuartzError(f"{key}: name a key of that phase, such as {key}.steps.")
            _assign(phase, deeper, value, key)
        return
    for name in list(table) if step == "*" else [step]:
        if deeper or isinstance(value, dict):
            if not isinstance(table.get(name), dict) and name not in ("phases", "changes"):
                table[name] = {}
            _assign(table.setdefault(name, []), deeper, value, key)
        else:
            for other in _LENGTHS if name in _LENGTHS else ():
                table.pop(other, None)
            table[name] = deepcopy(value)


def _select_phases(phases: list[Json], step: str, key: str) -> list[Json]:
    """Select phases by index from 0, by name, or all of them with `*`."""
    known = {str(number): phase for number, phase in enumerate(phases)}
    known |= {phase.get("name", "base"): phase for phase in phases}
    if step != "*" and step not in known:
        raise QuartzError(f"{key}: there is no phase '{step}'. {suggestion(step, [*known, '*'])}")
    return phases if step == "*" else [known[step]]


_RecipeEdit = Callable[[Json], None]


def leave_out(name: str, base: Recipe, tables: Json) -> None:
    """Remove a source, group, rule, edit, function or step from a recipe's tables.

    An ambiguous name takes a prefix, as in `source:spam` or `rule:spam`.
    """
    known: dict[str, dict[str, list[_RecipeEdit]]] = {}
    for category, plain_name, edit_recipe in _leave_out_edits(base):
        for spelling in (plain_name, f"{category}:{plain_name}"):
            known.setdefault(spelling, {}).setdefault(category, []).append(edit_recipe)
    if name not in known:
        raise QuartzError(
            f"--without: the recipe uses no source, group, rule or edit named '{name}'. "
            + suggestion(name, (spelling for spelling in known if ":" not in spelling))
        )
    if len(known[name]) > 1:
        choices = " or ".join(f"{category}:{name}" for category in known[name])
        raise QuartzError(f"--without: '{name}' has several meanings here. Write {choices}.")
    for edit_recipe in known[name].popitem()[1]:
        edit_recipe(tables)


def _leave_out_edits(base: Recipe) -> Iterator[tuple[str, str, _RecipeEdit]]:
    """Yield the category, name and recipe edit of everything that can be left out.

    Only a source that has a rule or an edit is changed, so that the others stay cached.
    """
    yield "step", "dedup", lambda tables: tables.setdefault("dedup", {}).update(enabled=False)
    for name, source in base.sources.items():
        for known_as in {name, base.groups[name]}:
            yield "source", known_as, partial(_drop_source, base, name)
        if source.kind == "verbatim":
            continue
        yield "step", "cleaning", partial(_in_source, name, _no_cleaning)
        yield "step", "masking", partial(_in_source, name, lambda keys: keys.update(mask=False))
        policies = Cleaner(name, source, base.folder).policies.values()
        for rule in {rule.name for policy in policies for rule in policy.rules}:
            yield "rule", rule, partial(_in_source, name, partial(_switch_off, "rules", rule))
        for edit in {edit for policy in policies for edit in policy.edits}:
            yield "edit", edit, partial(_in_source, name, partial(_switch_off, "edits", edit))
        for function in source.functions:
            function_name = function.rpartition(":")[2]
            yield (
                "function",
                function_name,
                partial(_in_source, name, partial(_drop_function, function)),
            )


def _in_source(name: str, edit_recipe: _RecipeEdit, tables: Json) -> None:
    if name in tables["sources"]:
        edit_recipe(tables["sources"][name])


def _switch_off(table: str, name: str, source: Json) -> None:
    source.setdefault(table, {})[name] = False


def _drop_function(function: str, source: Json) -> None:
    source["functions"] = [other for other in source.get("functions", []) if other != function]
    if not source["functions"]:
        source.pop("function_files", None)


def _no_cleaning(source: Json) -> None:
    for key in SourceCleaningConfig.model_fields.keys() - {"score_field"}:
        source.pop(key, None)
    source.update(preset="none", mask=False)


def _drop_source(base: Recipe, name: str, tables: Json) -> None:
    """Remove a source. Its share goes to the rest of its group, or else to the other groups."""
    tables["sources"].pop(name, None)
    if not (remaining := {source: base.groups[source] for source in tables["sources"]}):
        raise QuartzError(f"--without: with '{name}' left out, no source is left to train on.")
    for phase in tables["phases"]:
        for segment in [phase, *phase.get("changes", [])]:
            if mix := segment.get("mix"):
                segment["mix"] = {
                    n: w for n, w in mix.items() if n in {*remaining, *remaining.values()}
                }
            if within := segment.get("within"):
                segment["within"] = _rescaled(within, remaining, base.groups[name])


def _rescaled(within: dict[str, float], groups: dict[str, str], group: str) -> dict[str, float]:
    """Renormalize `within` where it fixes the share of every remaining source in the group."""
    shares = {source: share for source, share in within.items() if source in groups}
    members = [source for source in groups if groups[source] == group]
    if all(source in shares for source in members):
        total = sum(shares[source] for source in members)
        shares |= {s: shares[s] / total if total else 1 / len(members) for s in members}
    return shares
