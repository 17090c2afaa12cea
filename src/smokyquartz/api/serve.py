"""Serve a run's explorer on this machine."""

import threading
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Self

from smokyquartz.errors import QuartzError
from smokyquartz.explorer.server import Server
from smokyquartz.lineage.trail import Trail
from smokyquartz.progress import shown

_ANSWER_TOKENS = 100


class Explorer:
    """A running server. It ends with `close`, with its `with` block, or with the program."""

    def __init__(self, server: Server) -> None:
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
        with shown(progress):
            Trail(run).ensure_index(any_size=True)
    return Explorer(Server(Path(run).resolve(), port, _open_model))


def _open_model(folder: Path, is_chat: bool) -> Callable[[str], str]:
    # These import torch, which a visitor who generates nothing should not wait for.
    from smokyquartz.api.chat import Chat
    from smokyquartz.model.speaker import Speaker

    if is_chat:
        chat = Chat(folder, max_tokens=_ANSWER_TOKENS)
        return lambda prompt: f"\n{chat.reply(prompt).text}"
    speaker = Speaker(str(folder), _ANSWER_TOKENS, temperature=0.8, top_p=0.95, seed=0)
    tokenizer = speaker.tokenizer
    return lambda prompt: (
        speaker.speak(tokenizer.encode_prompt(prompt) or [tokenizer.begin], lambda _: None).text
    )
