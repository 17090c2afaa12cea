"""Write a run's report."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from smokyquartz.reporting.outputs import open_outputs
from smokyquartz.reporting.page import report_page
from smokyquartz.reporting.stage import REPORT_FILE, make_report
from smokyquartz.store.run import Run


@dataclass(frozen=True)
class Report:
    file: Path
    stages: list[str]  # those that it shows


def report(run: str | PathLike[str], out: str | PathLike[str] | None = None) -> Report:
    """Bring `report.html` and the models' cards up to date, from whichever stages are finished.

    With `out`, write the page to that file and leave the run alone: it may be read-only, or in
    the middle of a build.
    """
    opened = Run(Path(run))
    if out is not None:
        outputs = open_outputs(opened)
        page = report_page(outputs)
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        Path(out).unlink(missing_ok=True)  # it may be a link to a stored file
        Path(out).write_text(page, "utf-8", "replace")
        return Report(Path(out), [*outputs.stages])
    opened.entry("clean")  # first, since locking a folder makes it a run
    with opened.locked():
        make_report(opened, outputs := open_outputs(opened))
    return Report(Path(run, REPORT_FILE), [*outputs.stages])
