"""What a run is to be trained on, and the key of each of its steps. Nothing here needs torch."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from smokyquartz.errors import QuartzError
from smokyquartz.locate import find_model
from smokyquartz.model.shape import Shape, first_shape
from smokyquartz.recipe import Recipe
from smokyquartz.recipe.training import Training
from smokyquartz.schema import TRAIN, VALIDATION
from smokyquartz.store.entries import Entry
from smokyquartz.store.files import Json, digest_json
from smokyquartz.store.run import Run
from smokyquartz.store.spec import Spec
from smokyquartz.tokens.conversations import fitting
from smokyquartz.tokens.mixing import Supply, supply_of
from smokyquartz.tokens.phases import Leg, PhasePlan
from smokyquartz.tokens.planning import plan_phases
from smokyquartz.tokens.schedule import Schedule
from smokyquartz.tokens.shards import token_shards

VERSION = 1  # a new one abandons every user's trained steps: raise it only to correct a fault


@dataclass(frozen=True)
class Course:
    training: Training
    groups: Mapping[str, str]
    tokenizer: Entry
    encoded: Entry
    schedule: Schedule

    @property
    def start(self) -> Path | None:
        """The Llama folder that the first phase starts from. Only a whole recipe can find it."""
        if isinstance(self.training, Recipe) and (name := self.training.model.start):
            return find_model(name, self.training.folder)
        return None

    def shape(self, plan: PhasePlan) -> Shape:
        return phase_shape(first_shape(self.training.model, self.tokenizer.facts), plan)

    def key_at(self, phase: str, step: int) -> str:
        """Covers what decides the weights after that step: no name, and nothing that is later."""
        return next(key for key, last in self.keys[phase].items() if step <= last)

    def phase_keys(self) -> dict[str, str]:
        return {plan.name: self.key_at(plan.name, plan.steps) for plan in self.schedule.plans}

    @cached_property
    def keys(self) -> dict[str, dict[str, int]]:
        """By phase, each of its keys in order, with the last step that has it."""
        keys: dict[str, dict[str, int]] = {}
        earlier = None
        for plan in self.schedule.plans:
            shared, keys[plan.name] = self._shared_settings() | {"after": earlier}, {}
            for step in [*plan.forks, plan.steps]:
                settings = shared | {"phase": plan.settings_until(step)}
                earlier = Spec("phase", VERSION, settings, self._inputs(plan, step)).key
                keys[plan.name][earlier] = step
        return keys

    def spec(self) -> Spec:
        plans, inputs = self.schedule.plans, self.folder_inputs()
        phases = {}
        for plan in plans:
            phases[plan.name] = plan.settings_until(plan.steps) | self.folder_settings(plan)
            phases[plan.name]["changes"] = {
                str(change.step): plan.change_at(change.step) for change in plan.changes
            }
            inputs |= self._inputs(plan, plan.steps)
        settings = {"phases": phases, "order of phases": list(phases)}
        return Spec("train", VERSION, self._shared_settings() | settings, inputs)

    def folder_settings(self, plan: PhasePlan) -> Json:
        """With `folder_inputs`, what a model's folder and scores depend on beyond its weights."""
        return {"name": plan.name, "usable_context": plan.usable_context}

    def folder_inputs(self) -> dict[str, str]:
        held_out = [
            [part.facts["source"], part.digest(f"{VALIDATION}/")] for part in self.encoded.parts
        ]
        return {
            "the tokenizer": self.tokenizer.digest(),
            "the held-out text": digest_json(held_out),
        }

    def outline(self) -> Json:
        """With its stages, all that it takes to make it again with no recipe at hand."""
        training = self.training.model_dump(include=set(Training.model_fields), exclude_unset=True)
        plans = [asdict(plan) for plan in self.schedule.plans]  # defaults may change later
        return {"training": training, "groups": dict(self.groups), "plans": plans}

    def _shared_settings(self) -> Json:
        model = asdict(self.shape(self.schedule.plans[0]))
        del model["context"], model["rope_base"], model["rope_scaling"]  # each phase has its own
        return {"seed": self.training.seed, "model": model, "begin": self.tokenizer.facts["begin"]}

    def _inputs(self, plan: PhasePlan, step: int) -> dict[str, str]:
        mixes = [mix for steps, mix in plan.mixes if steps.start <= step]
        inputs = {
            f"the text of {s}": self._texts[s] for mix in mixes for group in mix for s in group
        }
        if start := self.tokenizer.facts.get("start"):
            inputs["the weights of model.start"] = start["weights"]
        return inputs

    @cached_property
    def _texts(self) -> dict[str, str]:
        digests: dict[str, list[str]] = {source: [] for source in self.groups}
        for part in self.encoded.parts:
            if part.facts[TRAIN]["documents"]:
                digests[part.facts["source"]].append(part.digest(f"{TRAIN}/"))
        return {source: digest_json(own) for source, own in digests.items()}


def phase_shape(first: Shape, plan: PhasePlan) -> Shape:
    return replace(
        first, context=plan.context, rope_base=plan.rope_base, rope_scaling=plan.rope_scaling
    )


def left_out(plans: Sequence[PhasePlan], supplies: Mapping[str, Supply]) -> list[str]:
    """A sentence for each source that no phase reads, and for conversations that do not fit."""
    read = {source for plan in plans for source, share in plan.source_shares.items() if share}
    unread = [
        f"No phase trains on '{source}'. To change that, name it or its group in a mix."
        for source in supplies
        if source not in read
    ]
    return unread + [
        f"The phase '{plan.name}' leaves out {count:,} of the {len(lengths):,} conversations of "
        f"'{source}', which do not fit. A context of {lengths.max() - 1:,} holds the longest."
        for plan in plans
        for source in plan.source_shares
        if (count := (~fitting(lengths := supplies[source].conversations, plan.context)).sum())
    ]


def plan_course(
    training: Training, groups: Mapping[str, str], tokenizer: Entry, encoded: Entry
) -> Course:
    shards = token_shards(encoded, TRAIN)
    supplies = {source: supply_of(own) for source, own in shards.items()}
    plans = plan_phases(training, groups, supplies, first_shape(training.model, tokenizer.facts))
    schedule = Schedule(training.seed, plans, shards)
    return Course(training, groups, tokenizer, encoded, schedule)


def open_course(run: Run, training: int | None = None) -> Course:
    """That of a run built as far as `encode`, or of one of its "trainings", counted from 0."""
    if training is None:
        encoded, tokenizer = run.entry("encode"), run.entry("tokenizer")
        outline = {name: run.note(name) for name in ("training", "groups")}
        last: Json = [{"stages": {}}, *run.note("trainings")][-1]
        if last | outline == last and last["stages"]["encode"] == encoded.spec.to_json():
            outline = last
    else:
        outline = run.note("trainings")[training]
        tokenizer, encoded = (_stored(run, outline["stages"][s]) for s in ("tokenizer", "encode"))
    settings, groups = Training.model_validate(outline["training"]), outline["groups"]
    if "plans" not in outline:  # which are settled when training starts
        return plan_course(settings, groups, tokenizer, encoded)
    plans = [
        PhasePlan(**p | {"changes": [Leg(**c) for c in p["changes"]]}) for p in outline["plans"]
    ]
    schedule = Schedule(settings.seed, plans, token_shards(encoded, TRAIN))
    return Course(settings, groups, tokenizer, encoded, schedule)


def _stored(run: Run, spec: Json) -> Entry:
    if not (entry := run.store.find(Spec(**spec))):
        raise QuartzError(
            f"What the stage '{spec['name']}' made for that training is damaged or gone. "
            "Build that training's recipe again, with `--until encode` and another --out."
        )
    return entry
