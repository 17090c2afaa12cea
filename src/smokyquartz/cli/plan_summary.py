"""A plan, laid out for the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType, group
from rich.filesize import decimal

from smokyquartz.amounts import brief, counted
from smokyquartz.api.plan import NOT_BUILT, Plan
from smokyquartz.cli.tables import table, warning


@group()
def plan_summary(plan: Plan) -> Iterator[RenderableType]:
    if set(plan.stages.values()) == {NOT_BUILT}:
        yield "Every stage would run. To compare with what a run has finished, give --out."
    else:
        stages = ((name, reason or "no, it is finished") for name, reason in plan.stages.items())
        yield table(["stage", "would it run, and why"], [], stages)
    yield ""
    phases = (
        (
            phase.name,
            f"{phase.optimizer}, {phase.schedule}",
            f"{phase.context:,}",
            f"{phase.batch_tokens:,}",
            f"{phase.steps:,}",
            brief(phase.steps * phase.batch_tokens),
            " → ".join(dict.fromkeys(f"{leg.learning_rate:.2g}" for leg in phase.legs)),
        )
        for phase in plan.phases
    )
    yield table(["phase", "optimizer"], ["context", "batch", "steps", "tokens", "rate"], phases)
    yield ""
    sources = (
        (
            name,
            use.group,
            "?" if use.tokens is None else brief(use.tokens),
            brief(use.trained_tokens),
            "?" if use.epochs is None else f"{use.epochs:.2f}",
        )
        for name, use in plan.sources.items()
    )
    yield table(["source", "group"], ["tokens", "trained on", "epochs"], sources)
    yield ""
    costs = (
        (name, cost.layout, decimal(cost.memory_bytes), _time(cost.days))
        for name, cost in plan.costs.items()
    )
    yield table(["phase", "layout"], ["memory", "time"], costs)
    yield ""
    yield f"{brief(plan.parameters)} parameters, with a vocabulary of {plan.vocabulary:,}."
    yield f"The training steps take about {_time(plan.days)} on {_hardware(plan)}."
    yield f"The run takes up to about {decimal(plan.disk_bytes)} of disk."
    if plan.device.kind == "cpu":
        yield "To plan for GPUs, give --devices."
    if plan.estimated:
        yield "Tokens are estimated from sizes. They are exact after `--until encode`."
    yield from map(warning, _warnings(plan))


def _time(days: float) -> str:
    for unit, count in (("days", days), ("hours", days * 24), ("minutes", days * 1440)):
        if count >= 2:
            return f"{count:,.{int(count < 10)}f} {unit}"
    return counted(round(days * 86_400), "second")


def _hardware(plan: Plan) -> str:
    device, count = plan.device, next(iter(plan.costs.values())).layout.devices
    name = "this CPU" if device.kind == "cpu" else counted(count, "GPU")
    return f"{name} at {device.mfu:.0%} of {device.tflops:,g} TFLOP/s"


def _warnings(plan: Plan) -> Iterator[str]:
    unread = {name: use.problem for name, use in plan.sources.items() if use.problem}
    if unread:
        yield (
            f"A build would stop, since {counted(len(unread), 'source')} cannot be read. "
            "The figures take each to be as large as the model can use. "
            + next(iter(unread.values()))
        )
    for name, use in plan.sources.items():
        if use.heavily_repeated:
            yield (
                f"{name} is repeated {use.epochs:.1f} times, and the model may learn it by heart. "
                "Lower its share, or add text."
            )
    yield from plan.left_out
    if large := [
        n for n, cost in plan.costs.items() if cost.memory_bytes > plan.device.memory_bytes
    ]:
        yield (
            f"A device's {decimal(plan.device.memory_bytes)} cannot hold {' or '.join(large)}. "
            "Give more --devices, or for a long context --sequence."
        )
    for name, steps in plan.abandoned_steps.items():
        verb = "may" if plan.estimated else "would"
        yield f"It {verb} abandon {steps:,} trained steps of '{name}', which needs --retrain."
