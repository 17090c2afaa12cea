"""`quartz demo`."""

from pathlib import Path

import smokyquartz
from smokyquartz.cli.shell import AsJson, Out, WorkerCount, show


def demo(
    out: Out = Path("runs/demo"), workers: WorkerCount = None, as_json: AsJson = False
) -> None:
    """Run the whole build on the built-in sample, offline.

    Example: quartz demo --out runs/demo
    """
    from smokyquartz.cli.demo_view import demo_view

    show(smokyquartz.demo(out, workers=workers), as_json, demo_view)
