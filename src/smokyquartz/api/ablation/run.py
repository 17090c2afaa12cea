"""Train variants of a recipe, and compare them with it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from smokyquartz.api.ablation.corpora import VariantBuilder, prepare_variants
from smokyquartz.api.ablation.results import (
    Ablation,
    compare_variant,
    is_our_plot,
    plot_differences,
)
from smokyquartz.api.ablation.trials import ABLATION_FOLDER, Evaluator, run_trials
from smokyquartz.api.ablation.variants import BASE, apply_variant, collect_variants, read_variants
from smokyquartz.api.inputs import source_name
from smokyquartz.core.errors import QuartzError
from smokyquartz.core.locate import user_path
from smokyquartz.core.progress import show_progress
from smokyquartz.core.recipe import Recipe, Source, load_recipe
from smokyquartz.core.store.files import read_json, write_json, write_text_atomic
from smokyquartz.core.store.outputs import check_output
from smokyquartz.core.store.run import Run
from smokyquartz.core.workers import Executor
from smokyquartz.data.benchmarks.registry import find_tasks
from smokyquartz.data.readers.files import distinct_names
from smokyquartz.data.readers.remote import is_url
from smokyquartz.evaluation.stage import check_evaluate_settings

Paths = str | PathLike[str] | Sequence[str | PathLike[str]]
_PLOT, _RESULTS = "differences.svg", "results.json"


def ablate(
    recipe: str | PathLike[str] | Recipe,
    out: str | PathLike[str],
    *,
    without: str | Sequence[str] = (),
    vary: Mapping[str, Sequence[Any]] | None = None,
    variants: Mapping[str, dict[str, Any]] | str | PathLike[str] | None = None,
    held_out: Paths = (),
    seeds: int = 3,
    jobs: int = 1,
    workers: int | None = None,
    cluster: str | None = None,
    progress: bool = True,
) -> Ablation:
    """Train each variant over several seeds, and write the comparison to `out/ablation/`.

    Call it again to resume. Each name in `without` is a variant, and so is each value of each key
    in `vary`. `variants` has named ones, with a `without` and a `set` each, or is a TOML file of
    those. Each path of `held_out` is a set to measure on, in place of the recipe's held-out split.
    """
    if seeds < 2 or jobs < 1:
        raise QuartzError(
            "Give 2 or more --seeds, since an interval needs them, and 1 or more --jobs."
        )
    base = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    named_variants = (
        read_variants(user_path(variants)) if isinstance(variants, str | PathLike) else variants
    )
    changes = collect_variants(
        [without] if isinstance(without, str) else without, vary or {}, named_variants or {}
    )
    recipes = {BASE: base} | {name: apply_variant(base, name, v) for name, v in changes.items()}
    run, seed_values = Run(user_path(out)), list(range(base.seed, base.seed + seeds))
    folder, sets = run.folder / ABLATION_FOLDER, _held_out_sources(held_out)

    _check_outputs(folder)
    with show_progress(progress), run.locked():
        check_evaluate_settings(base, run.digest_cache)
        tasks = find_tasks(base.evaluate.tasks, base.evaluate.data, base.folder, run.digest_cache)
        with Executor(workers, run.store.scratch, cluster) as executor:
            prepared, held_out_text = prepare_variants(VariantBuilder(run, executor), recipes, sets)
        outcomes = run_trials(prepared, seed_values, Evaluator(held_out_text, tasks), run, jobs)
        results = {
            name: compare_variant(trials, outcomes[BASE], run.folder)
            for name, trials in outcomes.items()
        }
        _check_outputs(folder)
        write_text_atomic(folder / _PLOT, plot_differences(results, seeds))
        figures = {name: asdict(result) for name, result in results.items()}
        write_json(folder / _RESULTS, {"seeds": seed_values, "variants": figures})
    return Ablation(seed_values, results, Path(out, ABLATION_FOLDER, _PLOT))


def _check_outputs(folder: Path) -> None:
    """Refuse to replace a plot or results that no ablation wrote."""
    if folder.is_file():
        raise QuartzError(f"{folder} is a file. Move it away, or give another --out.")
    check_output(folder / _PLOT, "--out", is_our_plot)
    check_output(folder / _RESULTS, "--out", _is_our_results)


def _is_our_results(path: Path) -> bool:
    results = read_json(path)
    return isinstance(results, dict) and results.keys() == {"seeds", "variants"}


def _held_out_sources(held_out: Paths) -> dict[str, Source]:
    """Make a source of each held-out set. Paths are absolute, as a recipe's folder may differ."""
    paths = [held_out] if isinstance(held_out, str | PathLike) else held_out
    locations = [p if is_url(fspath(p)) else user_path(p).absolute() for p in paths]
    names = distinct_names([source_name(fspath(location)) for location in locations], "-")
    return {
        name: Source(path=fspath(location), split="all")
        for name, location in zip(names, locations, strict=True)
    }
