"""Fill in what a recipe's phases leave out, mostly from the phase before."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from smokyquartz.errors import QuartzError
from smokyquartz.recipe.rules_of_thumb import TOKENS_PER_PARAMETER, peak_rate
from smokyquartz.recipe.training import Changeable, Optimizer, Phase, RateSchedule, Training
from smokyquartz.store.files import Json
from smokyquartz.tokens.mixing import Mix, Supply, source_shares
from smokyquartz.tokens.phases import Leg, PhasePlan

_SCHEDULE: RateSchedule = "cosine"
_ADAMW_WARMUP = 100  # steps, without which a short run ends clearly worse
_LARGE_BATCH = 2**18  # tokens
_LONG_WEIGHT = 4.0
_DECAY_SHARE = 0.5


class Model(Protocol):
    """The model before the first phase. Its context is 0 if it is untrained."""

    @property
    def hidden(self) -> int: ...
    @property
    def parameters(self) -> int: ...
    @property
    def context(self) -> int: ...
    @property
    def rope_base(self) -> float: ...
    @property
    def rope_scaling(self) -> Json | None: ...


class _Positions(NamedTuple):
    rope_base: float
    rope_scaling: Json | None
    usable_context: int


def plan_phases(
    training: Training, groups: Mapping[str, str], supplies: Mapping[str, Supply], model: Model
) -> list[PhasePlan]:
    """`groups` and `supplies` give each source's group and size."""
    plans: list[PhasePlan] = []
    positions = _Positions(model.rope_base, model.rope_scaling, model.context)
    # Published models were trained with AdamW, and Muon has not been shown to adapt them better.
    usual_optimizer: Optimizer = "adamw" if model.context else "muon"
    said: list[Changeable] = []  # the phases and changes so far
    for number, phase in enumerate(training.phases):
        key, (context, batch_tokens) = f"phases[{number}]", training.window(number)
        lengthens = 0 < (plans[-1].context if plans else model.context) < context
        long_weight = phase.long_weight or (_LONG_WEIGHT if lengthens else 1.0)
        natural = {s: sum(supplies[s].weights(context, long_weight)) for s in groups}
        usual_groups = _less_later_chat(groups, supplies, training.phases[number + 1 :])
        optimizer = _last("optimizer", training.phases[: number + 1]) or usual_optimizer
        schedule = _last("schedule", training.phases[: number + 1]) or _SCHEDULE

        rate = _usual_rate(optimizer, batch_tokens, model, plans[0] if plans else None)
        legs = []
        for step, values in [(1, phase), *((change.step, change) for change in phase.changes)]:
            said.append(values)
            mix, within = _last("mix", said), _last("within", said) or {}
            shares = source_shares(
                phase.name, mix, within, groups if mix else usual_groups, natural
            )
            legs.append(Leg(step, rate := values.learning_rate or rate, shares))

        tokens = phase.tokens or _usual_tokens(legs[0].mix, supplies, context, model, bool(plans))
        steps = phase.steps or max(-(-tokens // batch_tokens), 1)
        warmup, decay = _ramps(key, phase, optimizer, schedule, steps, model.hidden)
        positions = _positions(key, phase, context, positions)
        drawn_on = [supplies[source] for leg in legs for group in leg.mix for source in group]
        plans.append(
            PhasePlan(
                name=phase.name,
                context=context,
                batch_tokens=batch_tokens,
                steps=steps,
                mix=legs[0].mix,
                long_weight=long_weight,
                learning_rate=legs[0].learning_rate,
                warmup_steps=warmup,
                optimizer=optimizer,
                schedule=schedule,
                decay_steps=decay,
                changes=legs[1:],
                chat=any(plan.chat for plan in plans) or any(each.is_chat for each in drawn_on),
                **positions._asdict(),
            )
        )
    return plans


def _last(key: str, tables: Sequence[Changeable]) -> Any:
    given = (getattr(table, key) for table in reversed(tables))
    return next((value for value in given if value is not None), None)


def _less_later_chat(
    groups: Mapping[str, str], supplies: Mapping[str, Supply], later: Sequence[Phase]
) -> dict[str, str]:
    """Natural shares leave out the conversations that a later phase's mix asks for."""
    named = {name for phase in later for name, weight in (phase.mix or {}).items() if weight}
    return {
        source: group
        for source, group in groups.items()
        if not (named & {source, group} and supplies[source].is_chat)
    } or dict(groups)


def _usual_rate(
    optimizer: Optimizer, batch_tokens: int, model: Model, first: PhasePlan | None
) -> float:
    """A trained model is being adapted, and should not be shaken as hard as a new one."""
    rate = peak_rate(optimizer, model.hidden)
    earlier = first.legs[-1].learning_rate if first and first.optimizer == optimizer else None
    if not model.context:
        return (earlier or rate) / 4 if first else rate
    # It settled under large batches, and the noise of small ones would undo that.
    quieter = min(math.sqrt(batch_tokens / _LARGE_BATCH), 1)
    return min(float(f"{rate / 4 * quieter:.1e}"), earlier or rate)


def _usual_tokens(
    mix: Mix, supplies: Mapping[str, Supply], context: int, model: Model, is_later: bool
) -> int:
    """One pass, unless the model is too small for it. A later phase on text takes a tenth."""
    drawn_on = [supplies[source] for group in mix for source in group]
    one_pass = int(sum(sum(each.weights(context)) for each in drawn_on))
    tokens = min(one_pass, TOKENS_PER_PARAMETER * model.parameters)
    return tokens // 10 if is_later and not all(each.is_chat for each in drawn_on) else tokens


def _ramps(
    key: str, phase: Phase, optimizer: Optimizer, schedule: RateSchedule, steps: int, hidden: int
) -> tuple[int, int | None]:
    """The steps of the warm-up and of the decay."""
    least = _ADAMW_WARMUP if optimizer == "adamw" else 0
    if schedule == "cosine":
        if phase.decay_steps:
            raise QuartzError(f'{key}.decay_steps goes with schedule = "wsd". Set that too.')
        usual, decay = max(min(-(-steps // 20), 2000), min(least, steps // 4)), None
    else:
        # By the width and not the length, so that a longer phase has the same first steps.
        usual = min(max(hidden // 16, least), steps // 4)
        decay = phase.decay_steps or max(round(steps * _DECAY_SHARE), 1)
    warmup = usual if phase.warmup_steps is None else phase.warmup_steps
    latest = phase.changes[-1].step if phase.changes else 0
    for name, value in {"warmup_steps": warmup, "decay_steps": decay, "changes": latest}.items():
        if value and value > steps:
            raise QuartzError(
                f"{key}.{name} goes up to {value:,}, and the phase has {steps:,} steps. "
                "Lower it, or leave it out."
            )
    return warmup, decay and min(decay, max(steps - warmup, 1))


def _positions(key: str, phase: Phase, context: int, before: _Positions) -> _Positions:
    """A length that was reached before still holds, for as long as RoPE stays the same."""
    base, scaling = phase.rope_base or before.rope_base, before.rope_scaling
    if factor := phase.rope_interpolation:
        if scaling and scaling["rope_type"] != "linear":
            raise QuartzError(
                f"{key}.rope_interpolation: the model that the recipe starts from has "
                f"{scaling['rope_type']} scaling already. Leave the key out."
            )
        scaling = {"rope_type": "linear", "factor": float(factor)} if factor > 1 else None
    if phase.usable_context and phase.usable_context < context:
        raise QuartzError(f"{key}.usable_context is below the context, {context:,}. Raise it.")
    reached = before.usable_context if (base, scaling) == before[:2] else 0
    return _Positions(float(base), scaling, phase.usable_context or max(context, reached))
