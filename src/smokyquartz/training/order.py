"""What the processes of a team are told: which phase to train, from where, and when to stop."""

import json
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from smokyquartz.training.parallel.layout import Layout


@dataclass(frozen=True)
class Order:
    phase: str
    layout: Layout
    weights: Path | None  # a checkpoint of the phase, or the model that it starts from
    step: int = 0  # that checkpoint's
    whole: bool = False  # whether it holds the optimizer's state

    def dumps(self) -> str:
        return json.dumps(asdict(self), default=str)

    @staticmethod
    def loads(text: str | bytes) -> "Order":
        values = json.loads(text)
        weights = values["weights"] and Path(values["weights"])
        return Order(**values | {"layout": Layout(**values["layout"]), "weights": weights})


class _Sigterm(threading.Event):
    def __call__(self, *_: object) -> None:
        self.set()


@contextmanager
def noting_sigterm() -> Iterator[threading.Event]:
    """Inside, SIGTERM only sets the event. A block within another has the same one."""
    before = signal.getsignal(signal.SIGTERM)
    if isinstance(before, _Sigterm):
        yield before
    elif threading.current_thread() is not threading.main_thread():  # which alone may catch it
        yield threading.Event()
    else:
        signal.signal(signal.SIGTERM, noted := _Sigterm())
        try:
            yield noted
        finally:
            signal.signal(signal.SIGTERM, before)
