"""Generate text from a prompt, and chat with a model that has a chat template."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from os import PathLike
from pathlib import Path

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.store.record import is_run
from smokyquartz.data.readers.chat import ROLES, Turn
from smokyquartz.lineage.results import TextTrace
from smokyquartz.model.generation import Completion, Generator
from smokyquartz.model.sampling import CHAT_MAX_TOKENS, SamplingOptions
from smokyquartz.tokens.tokenizer.chat_template import ChatTemplate


@dataclass(frozen=True)
class Generation(Completion):
    """A sampled completion, with its prompt."""

    prompt: str  # which `text` follows
    trace: TextTrace | None  # of both together, on request


def generate(
    model: str | PathLike[str],
    prompt: str,
    *,
    max_tokens: int = SamplingOptions.max_tokens,
    temperature: float = SamplingOptions.temperature,
    top_p: float = SamplingOptions.top_p,
    seed: int = SamplingOptions.seed,
    trace: bool = False,
    all_matches: bool = False,
    on_text: Callable[[str], object] = lambda _: None,
) -> Generation:
    """Sample from a run, a model folder or a Hub name. A temperature of 0 is greedy.

    `on_text` gets the text as it comes, in whole characters. With `trace`, a model of a run also
    has the text looked up in that run's corpus. `all_matches` is `trace` with no span left out.
    """
    if not isinstance(prompt, str):
        raise QuartzError("Give one string as the prompt. For a list of messages, use `chat`.")
    generator = Generator(str(model), SamplingOptions(max_tokens, temperature, top_p, seed))
    folder = generator.folder.resolve()
    trace = trace or all_matches
    if trace and not _find_run(folder):
        raise QuartzError(f"--trace needs the model's corpus. Give a run, which {model} is not.")
    ids = generator.encode_prompt(prompt)
    completion = generator.generate(ids, on_text)
    full_text = (prompt + completion.text).strip()
    text_trace = _trace(folder, full_text, all_matches) if trace and full_text else None
    return Generation(completion.text, completion.tokens, completion.stop, prompt, text_trace)


def _find_run(model: Path) -> Path | None:
    """Find the run that has a model's folder in `models/` or in its store."""
    stored = (folder.parent for folder in model.parents if folder.name == "store")
    return next(filter(is_run, [model.parent.parent, *stored]), None)


def _trace(model: Path, text: str, all_matches: bool) -> TextTrace:
    # Importing the index's kernels takes longer than a small model takes to generate.
    from smokyquartz.api.lineage import trace
    from smokyquartz.lineage.trace import MAX_TRACE_CHARACTERS

    run = _find_run(model)
    assert run
    name = model.name if run == model.parent.parent else model.relative_to(run).as_posix()
    return trace(
        run,
        text[-MAX_TRACE_CHARACTERS:],
        model=name,
        spans=10,
        documents=20,
        nested=True,
        all_matches=all_matches,
    )


Messages = Sequence[Mapping[str, str]]


@dataclass(frozen=True)
class Reply(Completion):
    """The assistant's reply, with the conversation that it ends."""

    messages: list[dict[str, str]]  # the whole conversation, this reply included
    forgotten: int  # the oldest messages that no longer fitted the context


class Chat:
    """A chat model (a run, a model folder or a Hub name) that stays loaded between replies."""

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        max_tokens: int = CHAT_MAX_TOKENS,
        temperature: float = SamplingOptions.temperature,
        top_p: float = SamplingOptions.top_p,
        seed: int = SamplingOptions.seed,
    ) -> None:
        self._generator = Generator(
            str(model), SamplingOptions(max_tokens, temperature, top_p, seed)
        )
        if not self._generator.tokenizer.chat_template:
            raise QuartzError(
                f"{model} has no chat template, so it is not tuned for chat. Use `quartz "
                "generate`, or add a phase whose mix has a source of conversations."
            )
        self._template = ChatTemplate(self._generator.tokenizer)

    def reply(
        self, messages: str | Messages, on_text: Callable[[str], object] = lambda _: None
    ) -> Reply:
        """Answer the user's words, or the last of some messages with `role` and `content`."""
        turns = [Turn("user", messages)] if isinstance(messages, str) else parse_messages(messages)
        prompt, forgotten = self._fit_prompt(turns)
        completion = self._generator.generate(prompt, on_text, [self._template.end_of_turn_id])
        all_turns = [*turns, Turn("assistant", completion.text)]
        dialogue = [{"role": turn.role, "content": turn.content} for turn in all_turns]
        return Reply(completion.text, completion.tokens, completion.stop, dialogue, forgotten)

    def _fit_prompt(self, turns: list[Turn]) -> tuple[list[int], int]:
        """Encode the prompt, dropping the oldest exchanges until the reply has room.

        A system prompt always stays. Returns the token ids and the number of dropped messages.
        """
        context, first = self._generator.config.max_length, int(turns[0].role == "system")
        max_prompt_tokens = context - min(self._generator.options.max_tokens, context // 4)
        user_turns = [at for at, turn in enumerate(turns) if at > first and turn.role == "user"]
        for start in [first, *user_turns]:
            prompt = self._template.encode_prompt(turns[:first] + turns[start:], datetime.now())
            if len(prompt) <= max_prompt_tokens:
                break
        return prompt, start - first


def chat(
    model: str | PathLike[str],
    messages: str | Messages,
    *,
    max_tokens: int = CHAT_MAX_TOKENS,
    temperature: float = SamplingOptions.temperature,
    top_p: float = SamplingOptions.top_p,
    seed: int = SamplingOptions.seed,
    on_text: Callable[[str], object] = lambda _: None,
) -> Reply:
    """Generate one reply, streaming it to `on_text` in whole characters. For more, use `Chat`."""
    session = Chat(model, max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed)
    return session.reply(messages, on_text)


def parse_messages(messages: Messages) -> list[Turn]:
    """Check a list of messages with `role` and `content`, and make turns of them."""
    usable = (
        isinstance(m, Mapping) and m.get("role") in ROLES and isinstance(m.get("content"), str)
        for m in messages
    )
    if not (messages and all(usable)):
        raise QuartzError(
            f"Give a string, or a list of messages that each have a role ({', '.join(ROLES)}) "
            "and a string as their content."
        )
    return [Turn(message["role"], message["content"]) for message in messages]
