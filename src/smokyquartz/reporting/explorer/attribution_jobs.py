"""Run attribution in the background, since it can take minutes and must hold up no other page."""

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from smokyquartz.lineage.results import Attribution

_KEPT_JOBS = 32

# Held by the one job that is running in this process. A thread that is inside torch when Python
# ends aborts the process, so the exit waits for that job, which stops at its next progress report.
_RUNNING = threading.Lock()
atexit.register(_RUNNING.acquire)


class AttributionQuery(NamedTuple):
    """What to explain: the loss of a phase's model on `text` after `prompt`."""

    model: str
    chat: bool  # whether the prompt is a user's message
    prompt: str
    text: str | None  # None stands for the model's own answer


# From a run's folder and a phase, to a function that answers queries about its model.
AttributorLoader = Callable[[Path, str], Callable[[AttributionQuery], Attribution]]


class AttributionJobs:
    """Answers one query at a time, and keeps the last model and the latest results."""

    def __init__(self, folder: Path, load: AttributorLoader) -> None:
        self._folder, self._load = folder, lru_cache(1)(load)
        self._jobs: dict[AttributionQuery, Future[Attribution]] = {}

    def find(self, query: AttributionQuery) -> Future[Attribution] | None:
        return self._jobs.get(query)

    def start(self, query: AttributionQuery) -> None:
        """Start on a query, unless it is under way or has succeeded."""
        if (job := self.find(query)) and not (job.done() and job.exception()):
            return
        job = self._jobs[query] = Future()
        self._jobs = dict([*self._jobs.items()][-_KEPT_JOBS:])
        # Unlike an executor's thread, a daemon does not keep Ctrl-C waiting.
        threading.Thread(target=self._run, args=(query, job), daemon=True).start()

    def _run(self, query: AttributionQuery, job: Future[Attribution]) -> None:
        with _RUNNING:
            try:
                job.set_result(self._load(self._folder, query.model)(query))
            except Exception as error:  # The page that asks for the result shows it.
                job.set_exception(error)
