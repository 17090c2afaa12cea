"""Continue a prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike

from smokyquartz.model.speaker import Speaker, Speech


@dataclass(frozen=True)
class Generation(Speech):
    prompt: str  # which `text` follows


def generate(
    model: str | PathLike[str],
    prompt: str,
    *,
    max_tokens: int = 100,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    on_text: Callable[[str], object] = lambda _: None,
) -> Generation:
    """Sample from a run, a Llama folder or a Hub name. A temperature of 0 is greedy.

    `on_text` gets the text as it comes, in whole characters.
    """
    speaker = Speaker(str(model), max_tokens, temperature, top_p, seed)
    ids = speaker.tokenizer.encode_prompt(prompt) or [speaker.tokenizer.begin]
    return Generation(**vars(speaker.speak(ids, on_text)), prompt=prompt)
