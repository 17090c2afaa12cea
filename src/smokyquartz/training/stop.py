"""SIGTERM and Ctrl-C let training finish its step and save it. A second Ctrl-C does not wait."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from smokyquartz import progress


class Stop:
    """The handler of both signals."""

    asked = by_ctrl_c = False

    def __call__(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            if self.by_ctrl_c:
                raise KeyboardInterrupt
            self.by_ctrl_c = True
            progress.say("Stopping once this step is saved. Interrupt again to stop at once.")
        self.asked = True


@contextmanager
def noting_stop() -> Iterator[Stop]:
    """A block within another has the same `Stop`."""
    if isinstance(outer := signal.getsignal(signal.SIGTERM), Stop):
        yield outer
        return
    stop, numbers = Stop(), [signal.SIGTERM]
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # and not the caller's own
        numbers.append(signal.SIGINT)
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # which alone may catch them
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, stop))
        yield stop
