"""The explorer's cached view of a run, and the helpers that address and render its pages."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import urlencode

from markupsafe import Markup
from pydantic import Field

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.locate import MODEL_CONFIG_FILE
from smokyquartz.core.progress import printable
from smokyquartz.core.store.artifacts import MANIFEST_FILE
from smokyquartz.core.store.digest_cache import file_stamp
from smokyquartz.core.store.run import Run
from smokyquartz.data.dedup.inputs import CLEANED_TEXT, cleaned_text_digest
from smokyquartz.lineage import wording
from smokyquartz.lineage.trail import Trail
from smokyquartz.pipeline import STAGES
from smokyquartz.reporting.curves import PhaseMetrics, load_metrics
from smokyquartz.reporting.explorer.attribution_jobs import AttributionJobs, AttributorLoader
from smokyquartz.reporting.explorer.listing import RecordBrowser
from smokyquartz.reporting.meanings import describe_language
from smokyquartz.reporting.outputs import RunOutputs, open_outputs
from smokyquartz.reporting.page import report_page
from smokyquartz.reporting.render import STYLE, content_security_policy, render_template
from smokyquartz.reporting.rule_evidence import RunEvidence
from smokyquartz.tokens.phases import PhasePlan
from smokyquartz.training.artifacts import METRICS_FILE

EXPLORER_STYLE = STYLE + files(__package__).joinpath("style.css").read_text("utf-8")
MAX_URL_LENGTH = 60_000  # `http.server` accepts a little more.
# Besides `run.json`: what other commands add to a run, and a first build before it records them.
_WATCHED = ("run.json", "store/index", "store/findings", "store/clean", "store/dedup")

Start = Annotated[int, Field(ge=0, lt=2**32)]  # how many items come before a page of them


class ModelLoaders(NamedTuple):
    """The parts that need torch, which this layer may not import."""

    # From a model's folder and whether it is tuned for chat, to a prompt-to-completion function.
    generator: Callable[[Path, bool], Callable[[str], str]]
    attributor: AttributorLoader


class Redirect(NamedTuple):
    """A view's answer that sends the browser to another page (303 See Other)."""

    url: str


def page_url(page: str, /, **values: object) -> str:
    """Build a page's URL. It is relative, since all pages lie under the server's secret path."""
    return f"./{page}?{urlencode({k: v for k, v in values.items() if v is not None})}".rstrip("?")


def link(text: str, page: str, /, **values: object) -> Markup:
    """Build a link to a page, for a cell of a `Table`."""
    return Markup('<a href="{}">{}</a>').format(page_url(page, **values), printable(text))


class ExplorerSite:
    """An open run, with caches for the pages. It is not thread-safe.

    Only the trained steps are ever refreshed: open a new site once `is_stale` is true.
    """

    def __init__(self, folder: Path, loaders: ModelLoaders) -> None:
        self.folder = folder
        self._built, self._trained = self._built_stamps(), self._trained_stamps()
        self.run = Run(folder)
        self.run.check_exists()
        if not self.run.record["stages"]:
            self.run = _FirstBuild(folder)
        self.generator = lru_cache(1)(loaders.generator)
        self.attributions = AttributionJobs(folder, loaders.attributor)

    def is_stale(self) -> bool:
        """Tell whether a build, or another command, has changed the run's stages."""
        return self._built_stamps() != self._built

    def refresh_steps(self) -> None:
        """Drop the caches that depend on training, if it has logged a step since the last page."""
        if (trained := self._trained_stamps()) == self._trained:
            return
        self._trained = trained
        for name in ("started_phases", "metrics", "report"):
            vars(self).pop(name, None)
        if "outputs" in vars(self):
            vars(self.outputs).pop("unfinished_training", None)
        if "trail" in vars(self):
            self.trail.refresh()

    def _built_stamps(self) -> list[str]:
        return [file_stamp(path) for name in _WATCHED if (path := self.folder / name).exists()]

    def _trained_stamps(self) -> list[str]:
        return [*map(file_stamp, self.folder.glob(f"models/*/{METRICS_FILE}"))]

    @cached_property
    def outputs(self) -> RunOutputs:
        self._require("clean")
        return open_outputs(self.run)

    @cached_property
    def trail(self) -> Trail:
        self._require("dedup")
        return Trail(self.run)

    @cached_property
    def evidence(self) -> RunEvidence:
        return RunEvidence(self.outputs)

    @cached_property
    def browser(self) -> RecordBrowser:
        return RecordBrowser(self.outputs, self.evidence)

    @cached_property
    def report(self) -> str:
        return report_page(self.outputs)

    def _require(self, stage: str) -> None:
        if isinstance(self.run, _FirstBuild) and stage not in self.run.record["current"]:
            raise QuartzError(f"This page needs the stage '{stage}'. Reload it once that is done.")

    @cached_property
    def started_phases(self) -> list[PhasePlan]:
        """The phases that have been trained, or are being."""
        plans = self.outputs.plans if "encode" in self.run.record["current"] else []
        return [plan for plan in plans if (self.model_folder(plan.name) / METRICS_FILE).is_file()]

    @property
    def finished_models(self) -> dict[str, bool]:
        """Each finished phase, and whether its model is tuned for chat."""
        return {
            plan.name: plan.chat
            for plan in self.started_phases
            if (self.model_folder(plan.name) / MODEL_CONFIG_FILE).exists()
        }

    def check_model(self, name: str | None) -> str:
        if name is None or name not in self.finished_models:
            raise QuartzError(f"This run has no finished model '{name}'.")
        return name

    def model_folder(self, phase: str) -> Path:
        return self.folder / "models" / phase

    @cached_property
    def metrics(self) -> dict[str, PhaseMetrics]:
        files = {
            plan.name: self.model_folder(plan.name) / METRICS_FILE for plan in self.started_phases
        }
        return {name: load_metrics(file, self.outputs.kept) for name, file in files.items()}

    def render(self, template: str, /, problem: str | None = None, **values: object) -> str:
        """Render a page. In an error message, the run's name replaces its path on the machine."""
        return render_template(
            __package__,
            template,
            run=self.folder.name,
            progress=self.run.progress if isinstance(self.run, _FirstBuild) else None,
            problem=problem and problem.replace(str(self.folder), self.folder.name),
            style=Markup(EXPLORER_STYLE),
            policy=content_security_policy(EXPLORER_STYLE),
            page_url=page_url,
            wording=wording,
            describe_language=describe_language,
            **values,
        )


class _FirstBuild(Run):
    """A run whose first build has recorded no stage yet, seen with what its store has finished."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        # A build that was stopped may have left others.
        by_age = sorted(
            self.store.find_all("clean"), key=lambda a: (a.folder / MANIFEST_FILE).stat().st_mtime
        )
        if not by_age:
            return
        cleaned = by_age[-1]
        keys = [cleaned.cache_key] + [
            corpus.cache_key
            for corpus in self.store.find_all("dedup")
            if corpus.cache_key.inputs.get(CLEANED_TEXT) == cleaned_text_digest(cleaned)
        ]
        self._record["stages"] = {key.name: key.to_json() for key in keys}
        self._record["current"] = [*self._record["stages"]]
        self._record["recipe"] = {"sources": {name: {} for name in cleaned.facts["sources"]}}

    @property
    def progress(self) -> str:
        """Say what is finished."""
        stages = ", ".join(name for name in STAGES if self.store.addresses(name))
        finished = stages or f"{len(self.store.addresses('clean-part')):,} of clean's shards"
        return f"The run's first build is going on, or was stopped. Finished so far: {finished}."
