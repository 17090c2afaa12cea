"""A model to evaluate, and all that is known of it before it is loaded. No torch."""

import re
from dataclasses import dataclass
from pathlib import Path

from smokyquartz.errors import QuartzError, suggestion
from smokyquartz.locate import find_model, model_config
from smokyquartz.model.shape import from_config
from smokyquartz.recipe.evaluate import Scoring
from smokyquartz.store.files import Json, digest_json
from smokyquartz.store.memo import Memo
from smokyquartz.store.run import Run, is_run
from smokyquartz.tokenizer.chat import ChatTemplate, own_template
from smokyquartz.tokenizer.engine import Tokenizer
from smokyquartz.tokenizer.stage import find_tokenizer
from smokyquartz.training.course import open_course
from smokyquartz.training.description import describe_model
from smokyquartz.training.history import checkpoints_of

_READ = (".safetensors", ".json", ".jinja")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_USUAL_CONTEXT = 2048  # for a model that states none


@dataclass(frozen=True)
class ModelFiles:
    folder: Path  # with the configuration and the tokenizer
    weights: Path  # the same, or a checkpoint's folder
    digest: str


def find_model_files(name: str, memo: Memo, scratch: Path) -> ModelFiles:
    """A run, a model's folder, a Hub name, `RUN@PHASE`, or the checkpoint `RUN@PHASE:STEP`."""
    named = re.fullmatch(r"(.+)@(.+?)(?::(\d+))?", name)
    if named and not Path(name).exists() and is_run(run := Path(named[1]).expanduser()):
        folder, weights = _in_run(Run(run), named[2], named[3], scratch)
    else:
        folder = weights = find_model(name)
    model_config(folder)
    paths = {*folder.iterdir(), *weights.glob("model*.safetensors")}
    digests = {path.name: memo.digest(path) for path in paths if path.suffix in _READ}
    return ModelFiles(folder.absolute(), weights.absolute(), digest_json(digests))


def _in_run(run: Run, phase: str, step: str | None, scratch: Path) -> tuple[Path, Path]:
    if phase not in run.last_phases:
        hint = suggestion(phase, run.last_phases)
        raise QuartzError(f"{run.folder} has no phase '{phase}'. {hint}")
    finished = run.folder / "models" / phase
    if step is None and any(finished.glob("*.safetensors")):
        return finished, finished
    course = open_course(run, -1)
    kept = {str(c.facts["step"]): c.folder for c in checkpoints_of(run.store, course.keys[phase])}
    if step not in kept:
        raise QuartzError(
            f"The phase '{phase}' of {run.folder} "
            f"{f'kept no checkpoint of step {step}' if step else 'is not finished'}. "
            f"Write @{phase}:STEP with one of these steps: {', '.join(kept) or 'none yet'}."
        )
    folder = scratch / digest_json(str(kept[step]))
    describe_model(course, course.schedule.plan(phase), folder)
    return folder, kept[step]


class Dialect:
    """How text is given to a model and taken from it."""

    def __init__(self, folder: Path, scoring: Scoring) -> None:
        config = model_config(folder)
        self.is_llama = _is_llama(config)
        self.tokenizer = tokenizer = Tokenizer(find_tokenizer(str(folder), Path.cwd()))
        stated = config.get("text_config") or config
        own = next((stated[key] for key in _CONTEXT_KEYS if stated.get(key)), None)
        self.context: int = scoring.context or own or _USUAL_CONTEXT
        if own and self.context > own and not self.is_llama:
            raise QuartzError(
                f"The context of {folder} holds {own:,} tokens, and only a Llama can be tried "
                "beyond its own. Give a smaller --context."
            )
        ends = config.get("eos_token_id")
        self.ends = {tokenizer.end, *(ends if isinstance(ends, list) else [ends])}
        # Some base models come with a template too, but they do not stop where its replies end.
        tuned = own_template(tokenizer) and ChatTemplate(tokenizer).end in self.ends
        chats = tuned and scoring.protocol == "official" if scoring.chat is None else scoring.chat
        self.chat = ChatTemplate(tokenizer) if chats else None
        if self.chat:
            self.ends.add(self.chat.end)
        self._bytes = [tokenizer.token_bytes(number) for number in range(tokenizer.size)]

    def text(self, tokens: list[int]) -> str:
        """Up to the first end of text, and without markers."""
        end = next((at for at, token in enumerate(tokens) if token in self.ends), None)
        text = b"".join(map(self._bytes.__getitem__, tokens[:end])).decode("utf-8", "replace")
        return text if self.tokenizer.is_byte_level else text.removeprefix(" ")

    def spell(self, tokens: list[int]) -> str:
        """A prompt as the model sees it, markers and all."""
        parts = (self._bytes[token] or self.tokenizer.spelling(token).encode() for token in tokens)
        return b"".join(parts).decode("utf-8", "replace")


def _is_llama(config: Json) -> bool:
    try:
        from_config(config)
    except QuartzError:
        return False
    return True
