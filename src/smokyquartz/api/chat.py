"""Talk with a model that has a chat template."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from os import PathLike

from smokyquartz.errors import QuartzError
from smokyquartz.model.speaker import Speaker, Speech
from smokyquartz.sources.conversations import ROLES, Turn
from smokyquartz.tokenizer.chat import ChatTemplate

Messages = Sequence[Mapping[str, str]]


@dataclass(frozen=True)
class Reply(Speech):
    messages: list[dict[str, str]]  # the whole conversation, this reply included
    forgotten: int  # the oldest messages that no longer fitted the context


class Chat:
    """A run, a Llama folder or a Hub name, kept loaded from one reply to the next."""

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        max_tokens: int = 512,
        temperature: float = 0.8,
        top_p: float = 0.95,
        seed: int = 0,
    ) -> None:
        self._speaker = Speaker(str(model), max_tokens, temperature, top_p, seed)
        if not self._speaker.tokenizer.chat_template:
            raise QuartzError(
                f"{model} has no chat template, so it is not tuned for chat. Use `quartz "
                "generate`, or add a phase whose mix has a source of conversations."
            )
        self._template = ChatTemplate(self._speaker.tokenizer)

    def reply(
        self, messages: str | Messages, on_text: Callable[[str], object] = lambda _: None
    ) -> Reply:
        """Answer the user's words, or the last of some messages with `role` and `content`."""
        turns = [Turn("user", messages)] if isinstance(messages, str) else _turns(messages)
        prompt, forgotten = self._fitted(turns)
        speech = self._speaker.speak(prompt, on_text, [self._template.end])
        said = [*turns, Turn("assistant", speech.text)]
        dialogue = [{"role": turn.role, "content": turn.content} for turn in said]
        return Reply(speech.text, speech.tokens, speech.stop, dialogue, forgotten)

    def _fitted(self, turns: list[Turn]) -> tuple[list[int], int]:
        """Whole exchanges go, the oldest first, until a reply has room. A system prompt stays."""
        context, first = self._speaker.shape.context, int(turns[0].role == "system")
        most = context - min(self._speaker.max_tokens, context // 4)
        later = [at for at, turn in enumerate(turns) if at > first and turn.role == "user"]
        for start in [first, *later]:
            prompt = self._template.prompt(turns[:first] + turns[start:], datetime.now())
            if len(prompt) <= most:
                break
        return prompt, start - first


def chat(
    model: str | PathLike[str],
    messages: str | Messages,
    *,
    max_tokens: int = 512,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    on_text: Callable[[str], object] = lambda _: None,
) -> Reply:
    """One reply, which `on_text` gets as it comes, in whole characters. For more, use `Chat`."""
    opened = Chat(model, max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed)
    return opened.reply(messages, on_text)


def _turns(messages: Messages) -> list[Turn]:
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
