"""The first page: a text, or a model's answer to it, with the spans that the corpus has."""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal, NamedTuple

from pydantic import NonNegativeInt

from smokyquartz.errors import QuartzError
from smokyquartz.explorer.site import Redirect, Site, address
from smokyquartz.lineage.results import Trace
from smokyquartz.locate import MODEL_CONFIG_FILE

_LONGEST_ADDRESS = 60_000  # Python's server takes a little more


class Stretch(NamedTuple):
    text: str
    span: int | None  # the number of the best span that covers it, from 1
    generated: bool


def trace_page(
    site: Site,
    text: str = "",
    action: Literal["trace", "count"] = "trace",
    phase: str | None = None,
    step: int | None = None,
    model: str | None = None,
    prompt: NonNegativeInt | None = None,
) -> str:
    """`prompt` is the number of characters before those that `model` wrote."""
    trace = problem = None
    try:
        if text.strip():
            find = site.trail.count if action == "count" else site.trail.trace
            trace = find(text, phase=phase, step=step)
    except QuartzError as error:  # shown under the form, so that the text is not lost
        problem = str(error)
    return site.page(
        "trace.html",
        typed=text[:prompt],
        chosen={"phase": phase, "step": step, "model": model},
        phases=[plan.name for plan in site.started],
        models=[*_models(site)],
        trace=trace,
        stretches=[*_stretches(trace, prompt)] if trace else [],
        problem=problem,
    )


def submit(
    site: Site,
    text: str = "",
    action: Literal["trace", "count", "generate"] = "trace",
    phase: str | None = None,
    step: int | None = None,
    model: str | None = None,
) -> str | Redirect:
    """The form is posted, since a text may not fit an address. Most results then get their own."""
    text, prompt = text.replace("\r\n", "\n"), None
    if action == "generate":
        if model not in (models := _models(site)):
            raise QuartzError(f"This run has no finished model '{model}'.")
        answer = site.model(site.model_folder(model), models[model])(text)
        text, action, prompt = text + answer, "trace", len(text)
    place = address(
        "", text=text, action=action, phase=phase, step=step, model=model, prompt=prompt
    )
    if len(place) < _LONGEST_ADDRESS:
        return Redirect(place)
    return trace_page(site, text, action, phase, step, model, prompt)


def _models(site: Site) -> dict[str, bool]:
    """The finished phases, each with whether it is tuned for chat."""
    return {
        plan.name: plan.chat
        for plan in site.started
        if (site.model_folder(plan.name) / MODEL_CONFIG_FILE).exists()
    }


def _stretches(trace: Trace, prompt: int | None) -> Iterator[Stretch]:
    """Spans may overlap, and marks in a page may not: the better span has what both cover."""
    owners: list[int | None] = [None] * len(trace.text)
    for number, span in reversed([*enumerate(trace.spans, 1)]):
        if span.count:
            owners[span.start : span.end] = [number] * (span.end - span.start)
    for (owner, generated), places in groupby(
        range(len(owners)), lambda at: (owners[at], prompt is not None and at >= prompt)
    ):
        yield Stretch("".join(trace.text[at] for at in places), owner, generated)
