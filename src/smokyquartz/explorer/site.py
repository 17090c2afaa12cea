"""A run as the explorer holds it open, and how its pages are addressed and written."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from smokyquartz.lineage import wording
from smokyquartz.lineage.trail import Trail
from smokyquartz.pages.render import render
from smokyquartz.reporting.curves import Metrics, load_metrics
from smokyquartz.reporting.outputs import open_outputs
from smokyquartz.store.memo import stamp
from smokyquartz.store.run import Run
from smokyquartz.tokens.phases import PhasePlan
from smokyquartz.training.metrics import METRICS_FILE

# From a model's folder, and whether it is tuned for chat: a function from a prompt to what follows.
OpenModel = Callable[[Path, bool], Callable[[str], str]]

_QUOTED_CHARACTERS = 80


class Redirect(NamedTuple):
    address: str


def address(page: str, /, **values: object) -> str:
    """Relative, since all pages lie side by side under the server's secret."""
    return f"./{page}?{urlencode({k: v for k, v in values.items() if v is not None})}".rstrip("?")


def passage_address(record: str, start: int, text: str) -> str:
    """Masking can move a passage, so its opening words go with its place."""
    opening = text[:_QUOTED_CHARACTERS]
    return address("record", id=record, at=start, opening=opening, length=len(text))


class Site:
    """For one thread at a time. What it reads is kept, until `is_stale` says to open it anew."""

    def __init__(self, folder: Path, open_model: OpenModel) -> None:
        self.folder = folder
        self._built, self._trained = self._stamps()
        self.outputs, self.trail = open_outputs(Run(folder)), Trail(folder)
        self.batch = lru_cache(1)(self.trail.batch)  # a large one is shown over many pages
        self.model = lru_cache(1)(open_model)

    def _stamps(self) -> tuple[list[str], list[str]]:
        built = [*self.folder.glob("run.json"), *self.folder.glob("store/index")]
        return [*map(stamp, built)], [*map(stamp, self.folder.glob(f"models/*/{METRICS_FILE}"))]

    def is_stale(self, with_steps: bool) -> bool:
        """Whether a build has changed the run, or `with_steps`, has trained another step."""
        built, trained = self._stamps()
        return built != self._built or (with_steps and trained != self._trained)

    @cached_property
    def started(self) -> list[PhasePlan]:
        """The phases that have been trained, or are being."""
        plans = self.outputs.plans if "encode" in self.outputs.stages else []
        return [plan for plan in plans if (self.model_folder(plan.name) / METRICS_FILE).is_file()]

    def model_folder(self, phase: str) -> Path:
        return self.folder / "models" / phase

    @cached_property
    def metrics(self) -> dict[str, Metrics]:
        files = {plan.name: self.model_folder(plan.name) / METRICS_FILE for plan in self.started}
        return {name: load_metrics(file, self.outputs.kept) for name, file in files.items()}

    def page(self, template: str, /, problem: str | None = None, **values: object) -> str:
        """A message names the run as the page's head does, and not by its place on the machine."""
        values["problem"] = problem and problem.replace(str(self.folder), self.folder.name)
        helpers = {"address": address, "passage_address": passage_address, "wording": wording}
        return render(__package__, template, run=self.folder.name, **helpers, **values)
