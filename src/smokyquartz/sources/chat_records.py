"""Take the conversation out of a record: OpenAI messages, ShareGPT, Alpaca or Guanaco."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import orjson

from smokyquartz.sources.conversations import Turn, conversation_text
from smokyquartz.sources.fields import Keys, as_utf8, lookup, parsed, remove, resolve
from smokyquartz.sources.records import Fault, unreadable
from smokyquartz.store.files import Json

NO_REPLY = Fault("no_reply", "it has no reply of the assistant to learn from")

_SPEAKERS = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bing bard bot model ai function_call",
    "tool": "tool function observation function_response ipython",
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in names.split()}
_GUANACO_HEADING = re.compile(r"\s*### (Human|Assistant): ?")


class _NoConversationError(Exception):
    pass


class Dialogue:
    """One form of conversation, bound to the keys of some records. It stands in for a template."""

    only_key = None

    def __init__(self, form: str, fields: list[str], keys: Keys) -> None:
        self._read = _FORMS[form]
        self._paths = [resolve(name, keys) for name in ["system", "tools", *fields]]

    def take(self, record: Json) -> bytes | Fault:
        """Fill it, and remove from the record the fields that did."""
        text = self.fill(record)
        for path in filter(None, self._paths):
            remove(record, path)
        return text

    def fill(self, record: Json) -> bytes | Fault:
        system, tools, *values = (path and lookup(record, path) for path in self._paths)
        try:
            turns = _with_preamble(_text(system), parsed(tools), [*self._read(*values)])
            if not any(turn.learnt for turn in turns):
                return NO_REPLY
            return conversation_text(turns).encode()
        except (_NoConversationError, UnicodeError) as error:
            return unreadable(f"its conversation cannot be read: {error}")


def is_message(value: Any) -> bool:
    keys = value.keys() if isinstance(value, dict) else set()
    return (
        {"role", "content"} <= keys or {"role", "tool_calls"} <= keys or {"from", "value"} <= keys
    )


def _with_preamble(system: str, tools: Any, turns: list[Turn]) -> list[Turn]:
    """The system prompt comes first, and tells of any tools."""
    if turns and turns[0].role == "system":
        system, turns = turns[0].content, turns[1:]
    parts = [system, f"<tools>\n{_json(tools)}\n</tools>" if tools else ""]
    preamble = "\n\n".join(filter(None, parts))
    return [Turn("system", preamble), *turns] if preamble else turns


def _messages(messages: Any) -> Iterator[Turn]:
    if not isinstance(messages := parsed(messages), list) or not all(map(is_message, messages)):
        raise _NoConversationError("each message needs `role` and `content`, or `from` and `value`")
    for message in messages:
        speaker = _text(message.get("role") or message.get("from")).strip().lower()
        if speaker not in _ROLES:
            raise _NoConversationError(
                f"the role {speaker[:30]!r} is unknown. Rename it to one of {', '.join(_SPEAKERS)}"
            )
        content = _text(message.get("content") or message.get("value"))
        calls = parsed(message.get("tool_calls") or message.get("function_call")) or []
        if speaker == "function_call":
            content, calls = "", [parsed(content)]
        parts = [content, *map(_tool_call, calls if isinstance(calls, list) else [calls])]
        yield _turn(_ROLES[speaker], "\n".join(filter(None, parts)), message.get("weight") != 0)


def _alpaca(history: Any, instruction: Any, given: Any, output: Any) -> Iterator[Turn]:
    pairs = parsed(history) or []
    if not isinstance(pairs, list) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise _NoConversationError("`history` must be a list of pairs, a question and its answer")
    question = "\n".join(filter(None, [_text(instruction), _text(given)]))
    for asked, answered in [*pairs, (question, output)]:
        yield _turn("user", _text(asked))
        yield _turn("assistant", _text(answered))


def _guanaco(so_far: Any, reply: Any) -> Iterator[Turn]:
    _, *parts = _GUANACO_HEADING.split(f"{_text(so_far).rstrip()} {_text(reply)}")
    for speaker, content in zip(parts[::2], parts[1::2], strict=True):
        yield _turn(_ROLES[speaker.lower()], content)


_FORMS: dict[str, Callable[..., Iterator[Turn]]] = {
    "messages": _messages,
    "alpaca": _alpaca,
    "guanaco": _guanaco,
}


def _turn(role: str, content: str, has_weight: bool = True) -> Turn:
    return Turn(role, content, role == "assistant" and has_weight and bool(content.strip()))


def _text(content: Any) -> str:
    """Content is a string, or a list of parts."""
    if isinstance(content, list):
        return "\n".join(map(_text, content))
    if isinstance(content, dict):
        if content.get("text") is None:
            raise _NoConversationError(f"a part of it is not text but {content.get('type')!r}")
        return _text(content["text"])
    return content if isinstance(content, str) else as_utf8(content).decode()


def _tool_call(call: Any) -> str:
    call = call.get("function", call) if isinstance(call, dict) else call
    if isinstance(call, dict):
        call = {"name": call.get("name"), "arguments": parsed(call.get("arguments"))}
    return f"<tool_call>\n{_json(call)}\n</tool_call>"


def _json(value: Any) -> str:
    return _text(value) if isinstance(value, str | bytes) else orjson.dumps(value, str).decode()
