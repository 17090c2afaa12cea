"""Leave something out of a recipe's tables, by its name."""

from collections.abc import Callable, Iterator
from functools import partial

from smokyquartz.cleaning.judge import Cleaner
from smokyquartz.errors import QuartzError, suggestion
from smokyquartz.recipe import Recipe
from smokyquartz.recipe.cleaning import SourceCleaning
from smokyquartz.store.files import Json

Omission = Callable[[Json], None]


def leave_out(name: str, base: Recipe, tables: Json) -> None:
    """A name that has two meanings is given with its sort, as `source:spam` or `rule:spam`."""
    known: dict[str, dict[str, list[Omission]]] = {}
    for sort, bare, omission in _omissions(base):
        for spelling in (bare, f"{sort}:{bare}"):
            known.setdefault(spelling, {}).setdefault(sort, []).append(omission)
    if name not in known:
        raise QuartzError(
            f"--without: the recipe uses no source, group, rule or edit named '{name}'. "
            + suggestion(name, (spelling for spelling in known if ":" not in spelling))
        )
    if len(known[name]) > 1:
        choices = " or ".join(f"{sort}:{name}" for sort in known[name])
        raise QuartzError(f"--without: '{name}' has several meanings here. Write {choices}.")
    for omission in known[name].popitem()[1]:
        omission(tables)


def _omissions(base: Recipe) -> Iterator[tuple[str, str, Omission]]:
    """Only a source that has a rule or an edit is changed, so that the others are shared."""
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
            own = function.rpartition(":")[2]
            yield "function", own, partial(_in_source, name, partial(_drop_function, function))


def _in_source(name: str, omission: Omission, tables: Json) -> None:
    if name in tables["sources"]:
        omission(tables["sources"][name])


def _switch_off(table: str, name: str, source: Json) -> None:
    source.setdefault(table, {})[name] = False


def _drop_function(function: str, source: Json) -> None:
    source["functions"] = [other for other in source.get("functions", []) if other != function]


def _no_cleaning(source: Json) -> None:
    for key in SourceCleaning.model_fields.keys() - {"score_field"}:
        source.pop(key, None)
    source.update(preset="none", mask=False)


def _drop_source(base: Recipe, name: str, tables: Json) -> None:
    """Its tokens go to the rest of its group, or else to the other groups."""
    tables["sources"].pop(name, None)
    if not (left := {source: base.groups[source] for source in tables["sources"]}):
        raise QuartzError(f"--without: with '{name}' left out, no source is left to train on.")
    for phase in tables["phases"]:
        for stretch in [phase, *phase.get("changes", [])]:
            if mix := stretch.get("mix"):
                stretch["mix"] = {n: w for n, w in mix.items() if n in {*left, *left.values()}}
            if within := stretch.get("within"):
                stretch["within"] = _rescaled(within, left, base.groups[name])


def _rescaled(within: dict[str, float], groups: dict[str, str], group: str) -> dict[str, float]:
    """Where `within` gives the share of every source left in the group, they must add up to 1."""
    shares = {source: share for source, share in within.items() if source in groups}
    members = [source for source in groups if groups[source] == group]
    if all(source in shares for source in members):
        total = sum(shares[source] for source in members)
        shares |= {s: shares[s] / total if total else 1 / len(members) for s in members}
    return shares
