"""Encode conversations by a Jinja chat template, with a loss mask over the assistant's replies.

The ids are those of transformers' `apply_chat_template`, except that a special token inside a
message is encoded as plain text.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from functools import cached_property
from itertools import chain
from typing import Any, NoReturn

import numpy as np
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray

from smokyquartz.core.errors import QuartzError
from smokyquartz.data.readers.chat import Turn
from smokyquartz.tokens.tokenizer.engine import THINK_END, THINK_START, Tokenizer, require_utf8
from smokyquartz.tokens.tokenizer.vocabulary import TURN_END, TURN_START

# These are lone surrogates, so they occur in no valid text. The first is put inside a special token
# to keep it from being recognised, and the second marks the start of a reply. A template may
# rewrite or drop a reply's reasoning, so that has two of its own: before `<think>`, and inside it.
_SPLIT_SENTINEL, _REPLY_SENTINEL = "\ud800", "\ud801"
_THINK_SENTINEL, _REASONING_SENTINEL = "\ud802", "\ud803"
# Templates take a reply to start after its last `</think>`, also where no `<think>` opens it.
_REASONING = re.compile(r"((?:<think>\s*)?)(.*)(</think>(?:\s*(?=\S))?)", re.DOTALL)
_EMPTY_REASONING = re.compile(f"(<think>\\s*</think>\\s*){_REPLY_SENTINEL}")
_RENDERED_REASONING = re.compile(
    f"({_THINK_SENTINEL}|(?:<think>\\s*)?{_REASONING_SENTINEL})([^{_REPLY_SENTINEL}]*)"
    f"{_REPLY_SENTINEL}"
)
# Some templates print the date, and the training tokens must not change from day to day.
_TRAINING_DATE = datetime(2024, 1, 1)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")

_DEFAULT_TEMPLATE = """\
{{- BEGIN }}
{%- for message in messages %}
{{- OPEN + message['role'] + CLOSE }}
{%- if message['role'] == 'assistant' %}
{%- generation %}{{- message['content'] + END }}{%- endgeneration %}
{%- else %}{{- message['content'] + END }}
{%- endif %}
{{- '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- OPEN + 'assistant' + CLOSE }}{%- endif %}"""


class ChatTemplate:
    """The tokenizer's own chat template, or else our default one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.text = tokenizer.chat_template or _default_template(tokenizer)
        self._tokenizer = tokenizer
        longest_first = sorted(tokenizer.special_tokens.values(), key=len, reverse=True)
        pattern = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._special_token = re.compile(f"({pattern})")
        self._special_token_start = re.compile(f"(?={pattern}).")

    def encode_prompt(
        self, turns: Iterable[Turn], date: datetime = _TRAINING_DATE, skip_reasoning: bool = False
    ) -> list[int]:
        """Encode a conversation with the generation prompt. Some templates print the `date`.

        `skip_reasoning` turns Qwen3's switch off, and closes a `<think>` that the prompt ends with.
        """
        escaped = [(turn.role, self._escape_special_tokens(turn.content)) for turn in turns]
        options = {"enable_thinking": False} if skip_reasoning else {}
        text = self._render(escaped, True, date, **options)
        if skip_reasoning and text.rstrip().endswith(THINK_START):
            text += f"\n{THINK_END}\n\n"
        if not (ids := self._encode(text)):
            raise QuartzError("The chat template gives an empty prompt. Correct the template.")
        return ids

    def render_prompt(self, turns: Iterable[Turn]) -> str:
        """Render a conversation with the generation prompt, as text for another program."""
        return self._render([(turn.role, turn.content) for turn in turns], True, _TRAINING_DATE)

    def encode_with_loss_mask(self, turns: Sequence[Turn]) -> tuple[list[int], NDArray[np.bool_]]:
        """Encode a conversation for training, with a mask of the tokens that have a loss.

        The mask covers each reply, any reasoning of it that the template keeps, and the special
        token that closes it.
        """
        marked, indents = [], []
        for role, content, has_loss in turns:
            # The sentinel goes after any whitespace, so that a template can still trim that.
            escaped = self._escape_special_tokens(content.lstrip())
            indent = content[: len(content) - len(content.lstrip())]
            marked.append((role, indent + (_mark_reply(escaped) if has_loss else escaped)))
            indents += [indent] * has_loss
        rendered = _start_replies_at_reasoning(self._render(marked, False, _TRAINING_DATE))
        *before_replies, last = rendered.split(_REPLY_SENTINEL)
        ids = self._encode(rendered := "".join([*before_replies, last]))
        specials = [at for at, token in enumerate(ids) if token in self._tokenizer.special_tokens]
        closed = all(self._special_token.search(text) for text in [*before_replies[1:], last])
        if len(before_replies) != len(indents) or not closed:
            raise QuartzError(
                "The chat template drops a reply, or closes it with no special token."
            )
        if len(specials) != len(self._special_token.findall(rendered)):
            raise QuartzError(
                "The tokenizer reads a special token as text, or unknown text as a special token."
            )

        mask, specials_before = np.zeros(len(ids), bool), 0
        for text, indent in zip(before_replies, indents, strict=True):
            parts = self._special_token.split(text.removesuffix(indent))
            specials_before += len(parts) // 2
            at = specials[specials_before - 1] if specials_before else 0
            # A token may span the reply's start. The first that does belongs to the reply.
            for token in self._encode("".join(parts[-2:])):
                if token != ids[at]:
                    break
                at += 1
            mask[max(at, 1) : specials[specials_before] + 1] = True
        return ids, mask

    @cached_property
    def end_of_turn_id(self) -> int:
        """The special token that closes a reply, or EOS if the template has none."""
        try:
            ids, mask = self.encode_with_loss_mask(
                [Turn("user", "a"), Turn("assistant", "b", True)]
            )
        except QuartzError:
            return self._tokenizer.eos_id
        return ids[int(np.flatnonzero(mask)[-1])] if mask.any() else self._tokenizer.eos_id

    def _escape_special_tokens(self, content: str) -> str:
        return self._special_token_start.sub(rf"\g<0>{_SPLIT_SENTINEL}", require_utf8(content))

    def _encode(self, text: str) -> list[int]:
        return [
            *chain(*map(self._tokenizer.encode_with_special_tokens, text.split(_SPLIT_SENTINEL)))
        ]

    def _render(
        self,
        turns: Iterable[tuple[str, str]],
        add_generation_prompt: bool,
        date: datetime,
        **options: bool,
    ) -> str:
        try:
            return self._compiled(
                messages=[{"role": role, "content": content} for role, content in turns],
                add_generation_prompt=add_generation_prompt,
                tools=None,
                documents=None,
                strftime_now=date.strftime,
                **options,
                **self._tokenizer.special_tokens_map,
            )
        except Exception as error:  # a template is someone else's program, and can fail in any way
            raise QuartzError(f"The chat template fails: {error}") from error

    @cached_property
    def _compiled(self) -> Callable[..., str]:
        """The template's render function, in Jinja's sandbox with transformers' settings."""
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        # transformers' `generation` tag only marks text, so here it becomes an `if` that is true.
        text = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if 1"), self.text)
        return sandbox.from_string(text, {"raise_exception": _raise_template_error}).render


def strip_reasoning(reply: str) -> str:
    """Return what follows a reply's reasoning, which is nothing if that never ends."""
    _, closed, answer = reply.rpartition(THINK_END)
    if closed:
        return answer.lstrip()
    return "" if reply.lstrip().startswith(THINK_START) else reply


def _mark_reply(reply: str) -> str:
    """Add the sentinels to a reply that has a loss."""
    if not (match := _REASONING.match(reply)):
        return _REPLY_SENTINEL + reply
    opening, reasoning, closing = match.groups()
    marked = _THINK_SENTINEL * bool(opening or not reasoning) + opening
    marked += _REASONING_SENTINEL * bool(reasoning) + reasoning + closing
    return marked + _REPLY_SENTINEL + reply[match.end() :]


def _start_replies_at_reasoning(rendered: str) -> str:
    """Move each reply's sentinel back to its reasoning, if that was rendered. Drop the others.

    An empty block that the template adds counts too, since the model has to generate that.
    """
    if not any(mark in rendered for mark in (THINK_END, _THINK_SENTINEL, _REASONING_SENTINEL)):
        return rendered
    moved = _RENDERED_REASONING.sub(rf"{_REPLY_SENTINEL}\1\2", rendered)
    moved = _EMPTY_REASONING.sub(rf"{_REPLY_SENTINEL}\1", moved)
    return moved.replace(_THINK_SENTINEL, "").replace(_REASONING_SENTINEL, "")


def _default_template(tokenizer: Tokenizer) -> str:
    """Build a ChatML template. Without ChatML's tokens, roles are text and EOS closes a turn."""
    bos, eos = tokenizer.id_to_token(tokenizer.bos_id), tokenizer.id_to_token(tokenizer.eos_id)
    parts = {"OPEN": "<|", "CLOSE": "|>\n", "END": eos}
    if {TURN_START, TURN_END} <= set(tokenizer.special_tokens.values()):
        parts = {"OPEN": TURN_START, "CLOSE": "\n", "END": TURN_END}
    parts["BEGIN"] = "" if bos == eos else bos
    return re.sub("|".join(parts), lambda name: repr(parts[name[0]]), _DEFAULT_TEMPLATE)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)
