"""A phase with every value settled, and what follows from those for each of its steps."""

import math
from dataclasses import asdict, dataclass, field
from itertools import groupby

from smokyquartz.recipe.training import Optimizer, RateSchedule
from smokyquartz.store.files import Json
from smokyquartz.tokens.mixing import Mix

_FINAL_COSINE_SHARE = 0.1


@dataclass(frozen=True)
class Leg:
    """The peak rate and the mix that hold from `step` on."""

    step: int
    learning_rate: float
    mix: Mix


@dataclass(frozen=True)
class PhasePlan:
    name: str
    context: int
    batch_tokens: int
    steps: int
    mix: Mix
    long_weight: float
    rope_base: float
    learning_rate: float
    warmup_steps: int
    optimizer: Optimizer = "adamw"
    schedule: RateSchedule = "cosine"
    decay_steps: int | None = None  # under "wsd"
    changes: list[Leg] = field(default_factory=list)
    rope_scaling: Json | None = None
    usable_context: int = 0  # the length that its folder states
    chat: bool = False  # whether it, or a phase before it, draws on a source of conversations

    @property
    def rows_per_step(self) -> int:
        return self.batch_tokens // self.context

    @property
    def legs(self) -> list[Leg]:
        return [Leg(1, self.learning_rate, self.mix), *self.changes]

    @property
    def mixes(self) -> list[tuple[range, Mix]]:
        """Each mix with its steps. A new rate alone starts none, so it changes no batch."""
        firsts = [next(legs) for _, legs in groupby(self.legs, lambda leg: leg.mix)]
        ends = [*(leg.step for leg in firsts[1:]), self.steps + 1]
        return [(range(leg.step, end), leg.mix) for leg, end in zip(firsts, ends, strict=True)]

    @property
    def source_shares(self) -> dict[str, float]:
        """Over all of its steps."""
        shares: dict[str, float] = {}
        for steps, mix in self.mixes:
            for source, share in (item for group in mix for item in group.items()):
                shares[source] = shares.get(source, 0) + share * (len(steps) / self.steps)
        return shares

    @property
    def forks(self) -> list[int]:
        """The last step before each change and before the decay: where variants of it part."""
        steps = {change.step - 1 for change in self.changes} | {self._steady_steps}
        return sorted(steps - {0})

    @property
    def _steady_steps(self) -> int:
        """How many steps go by before the phase's length has any effect."""
        return self.steps - self.decay_steps if self.decay_steps else 0

    def rate(self, step: int) -> float:
        """A linear warm-up. Then a cosine to a tenth, or the peak until a linear fall to zero."""
        peak = [leg for leg in self.legs if leg.step <= step][-1].learning_rate
        if step <= self.warmup_steps:
            return peak * step / self.warmup_steps
        if self.decay_steps:
            return peak * min((self.steps - step + 1) / (self.decay_steps + 1), 1)
        cosine = math.cos(math.pi * (step - self.warmup_steps) / (self.steps - self.warmup_steps))
        return peak * (_FINAL_COSINE_SHARE + (1 - _FINAL_COSINE_SHARE) * (1 + cosine) / 2)

    def change_at(self, step: int) -> Json:
        """For the record: the values that are new at this step."""
        for before, leg in zip(self.legs, self.changes, strict=False):
            if leg.step == step:
                mix = {source: share for group in leg.mix for source, share in group.items()}
                new: Json = {"mix": mix} if leg.mix != before.mix else {}
                if leg.learning_rate != before.learning_rate:
                    new["learning_rate"] = leg.learning_rate
                return new
        return {}

    def settings_until(self, step: int) -> Json:
        """Those that decide the weights after this step."""
        settings = asdict(self) | {"changes": [asdict(c) for c in self.changes if c.step <= step]}
        idle = {"name", "usable_context", "chat"}
        if step <= self._steady_steps:
            idle |= {"steps", "decay_steps"}
        return {key: value for key, value in settings.items() if key not in idle}
