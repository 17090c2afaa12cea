"""Continue a prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from smokyquartz.errors import QuartzError
from smokyquartz.lineage.results import Trace
from smokyquartz.model.speaker import Speaker, Speech
from smokyquartz.store.run import is_run


@dataclass(frozen=True)
class Generation(Speech):
    prompt: str  # which `text` follows
    trace: Trace | None  # of both together, on request


def generate(
    model: str | PathLike[str],
    prompt: str,
    *,
    max_tokens: int = 100,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    trace: bool = False,
    on_text: Callable[[str], object] = lambda _: None,
) -> Generation:
    """Sample from a run, a Llama folder or a Hub name. A temperature of 0 is greedy.

    `on_text` gets the text as it comes, in whole characters. With `trace`, a model of a run also
    has the text looked up in that run's corpus.
    """
    speaker = Speaker(str(model), max_tokens, temperature, top_p, seed)
    folder = speaker.folder.resolve()
    if trace and not is_run(folder.parent.parent):
        raise QuartzError(f"--trace needs the model's corpus. Give a run, which {model} is not.")
    ids = speaker.tokenizer.encode_prompt(prompt) or [speaker.tokenizer.begin]
    speech = speaker.speak(ids, on_text)
    whole = (prompt + speech.text).strip()
    found = _trace(folder, whole) if trace and whole else None
    return Generation(speech.text, speech.tokens, speech.stop, prompt, found)


def _trace(model: Path, text: str) -> Trace:
    # Importing the index's kernels takes longer than a small model takes to speak.
    from smokyquartz.api.trace import trace
    from smokyquartz.lineage.spans import MOST_CHARACTERS

    return trace(
        model.parent.parent, text[-MOST_CHARACTERS:], model=model.name, spans=3, documents=2
    )
