"""Write a run's report, and serve its explorer."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Self

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.locate import user_path
from smokyquartz.core.progress import show_progress
from smokyquartz.core.store.outputs import check_output, is_our_page, write_output
from smokyquartz.core.store.permissions import explaining_private_files
from smokyquartz.core.store.run import REPORT_FILE, Run
from smokyquartz.lineage.results import Attribution
from smokyquartz.lineage.trail import Trail
from smokyquartz.model.sampling import SamplingOptions
from smokyquartz.reporting.explorer.attribution_jobs import AttributionQuery
from smokyquartz.reporting.explorer.server import ExplorerServer
from smokyquartz.reporting.explorer.site import ModelLoaders
from smokyquartz.reporting.outputs import RunOutputs, open_outputs
from smokyquartz.reporting.page import report_page
from smokyquartz.reporting.stage import make_report


@dataclass(frozen=True)
class Report:
    """The report that was written, and what it covers."""

    file: Path
    stages: list[str]  # those that it shows
    forgotten: list[str]  # the results of `evaluate` and `leakage` that were deleted
    divergence: str | None = None  # why training was stopped, if a phase diverged


def report(
    run: str | PathLike[str], out: str | PathLike[str] | None = None, *, forget: str | None = None
) -> Report:
    """Bring `report.html` and the models' cards up to date, from whichever stages are finished.

    With `out`, write the page to that file and leave the run alone: it may be read-only, or in
    the middle of a build. `forget` deletes the results of `evaluate` and `leakage` whose task,
    model or command has these words, such as `--limit 20`.
    """
    target = Run(user_path(run))
    if out is None:
        outputs, forgotten = make_report(target, forget)
        return _report_result(Path(run, REPORT_FILE), outputs, forgotten)
    if forget is not None:
        raise QuartzError("--forget changes the run, and --out leaves it alone. Give one of them.")
    check_output(user_path(out), "--out", is_our_page)
    with explaining_private_files():
        page = report_page(outputs := open_outputs(target))
    write_output(user_path(out), page, "--out", is_our_page)
    return _report_result(user_path(out), outputs, [])


def _report_result(file: Path, outputs: RunOutputs, forgotten: list[str]) -> Report:
    divergence = outputs.divergence.summary if outputs.divergence else None
    return Report(file, [*outputs.stages], forgotten, divergence)


_ANSWER_TOKENS, _OPPOSING_DOCUMENTS = 100, 3


class Explorer:
    """A running explorer server. It stops with `close`, its `with` block, or the program."""

    def __init__(self, server: ExplorerServer) -> None:
        self.url = server.url  # with a secret: whoever has it can read the run
        self._server = server
        self._thread = threading.Thread(target=server.serve_forever, args=[0.1], daemon=True)
        self._thread.start()

    def __repr__(self) -> str:
        return f"<Explorer at {self.url} >"  # the space keeps `>` out of a notebook's link

    def wait(self) -> None:
        """Block until it is closed."""
        self._thread.join()

    def close(self) -> None:
        """Stop serving, and free the port."""
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(
    run: str | PathLike[str], *, port: int = 8765, build_index: bool = False, progress: bool = True
) -> Explorer:
    """Start the explorer in the background, at 127.0.0.1. With a `port` of 0, any free one.

    It writes nothing. Tracing needs the index: `build_index` builds a missing one first.
    """
    if not 0 <= port < 2**16:
        raise QuartzError(f"There is no port {port}. Give one up to 65535, or 0 for any free one.")
    if build_index:
        with show_progress(progress):
            Trail(run).ensure_index(any_size=True)
    loaders = ModelLoaders(_open_model, _open_attributor)
    return Explorer(ExplorerServer(user_path(run).resolve(), port, loaders))


def _open_model(folder: Path, is_chat: bool) -> Callable[[str], str]:
    """Load a model for the explorer, as a function from a prompt to its completion."""
    # These import torch, which a visitor who generates nothing should not wait for.
    from smokyquartz.api.generation import Chat
    from smokyquartz.model.generation import Generator

    if is_chat:
        chat = Chat(folder, max_tokens=_ANSWER_TOKENS)
        return lambda prompt: f"\n{chat.reply(prompt).text}"
    generator = Generator(str(folder), SamplingOptions(max_tokens=_ANSWER_TOKENS))
    return lambda prompt: generator.generate(generator.encode_prompt(prompt), lambda _: None).text


def _open_attributor(run: Path, phase: str) -> Callable[[AttributionQuery], Attribution]:
    """Load a phase's model for the explorer, as a function from a query to its attribution."""
    from smokyquartz.api.attribution import Attributor

    attributor = Attributor(run, phase=phase)

    def attribute(query: AttributionQuery) -> Attribution:
        prompt = [{"role": "user", "content": query.prompt}] if query.chat else query.prompt
        return attributor.attribute(prompt, query.text, against=_OPPOSING_DOCUMENTS)

    return attribute
