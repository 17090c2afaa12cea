"""The recipe's settings for the model, its training phases and its evaluation."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from smokyquartz.core.recipe.data import ConfigModel, Count, Name, Share, check_size
from smokyquartz.core.serialization import Serializer

# Rules of thumb for defaults, `init` and `plan`.
BYTES_PER_TOKEN = 3.5  # for all three languages, until there is a tokenizer
TOKENS_PER_PARAMETER = 20  # about the best use of compute (Hoffmann et al., 2022)
MAX_EPOCHS = 4  # up to here, repeats are about as good as new text (Muennighoff et al., 2023)

_LR_AT_WIDTH_256 = {"adamw": 2e-3, "muon": 5e-3}


DEFAULT_CONTEXT, DEFAULT_BATCH_TOKENS = 512, 8192
DEFAULT_LORA_RANK, DEFAULT_LORA_ALPHA = 16, 32

InitName = Literal["induction", "normal"]
OptimizerName = Literal["adamw", "muon"]
TrainPrecision = Literal["bf16", "fp8"]
TrainableName = Literal["all", "embeddings", "lora", "lora+embeddings"]
LrSchedule = Literal["linear", "cosine", "wsd", "constant"]
Betas = Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)]


EvalProtocol = Literal["official", "lm-eval"]
EvalPrecision = Literal["fp32", "bf16"]
SCORING_FORMAT = Serializer(["protocol", "context", "chat", "precision"])
EVALUATE_FORMAT = Serializer(
    ["protocol", "subjects"], dict.fromkeys(["shots", "context", "chat", "precision", "limit"])
)


class ModelSettings(ConfigModel):
    """`[model]`: the family and size of a new model, or the trained model to start from."""

    start: Annotated[str, Field(min_length=1)] | None = None  # a trained model to continue training
    family: Literal["llama", "mistral", "qwen2", "qwen3"] = "llama"
    layers: PositiveInt = 4
    hidden: PositiveInt = 256
    heads: PositiveInt | None = None
    kv_heads: PositiveInt | None = None
    intermediate: PositiveInt | None = None
    tie_embeddings: bool = False
    init: InitName | None = None

    _sizes = field_validator("layers", "hidden", "intermediate")(check_size)

    @property
    def head_count(self) -> int:
        return self.heads or max(self.hidden // (128 if self.hidden >= 2048 else 64), 1)

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads or self.head_count

    @property
    def intermediate_size(self) -> int:
        """The MLP's width: 8/3 of `hidden`, rounded up as in Llama (11,008 for 4,096)."""
        multiple = 256 if self.hidden >= 1024 else 32
        return self.intermediate or -(-8 * self.hidden // (3 * multiple)) * multiple

    def parameters(self, vocabulary: int, head_size: int | None = None) -> int:
        """Count the parameters of a Llama of these sizes, with this vocabulary size."""
        width = (self.head_count + self.kv_head_count) * (
            head_size or self.hidden // self.head_count
        )
        layer = self.hidden * (2 * width + 3 * self.intermediate_size + 2)
        embeddings = vocabulary * self.hidden * (1 if self.tie_embeddings else 2)
        return self.layers * layer + embeddings + self.hidden

    @model_validator(mode="after")
    def _check_sizes_and_init(self) -> Self:
        if self.start and self.init:
            raise ValueError("'init' draws a new model's weights: give it or 'start', not both")
        if self.start:  # the other keys are then checked against that model's config
            return self
        if self.hidden % (2 * self.head_count):  # RoPE rotates a head's values in pairs
            raise ValueError(f"'hidden' must be a multiple of twice 'heads' ({self.head_count})")
        if self.head_count % self.kv_head_count:
            raise ValueError(f"'heads' ({self.head_count}) must be a multiple of 'kv_heads'")
        return self


class PhaseOverrides(ConfigModel):
    """The keys of a phase that can be given new values from one of its steps on."""

    learning_rate: PositiveFloat | None = None
    mix: dict[str, NonNegativeFloat] | None = None
    within: dict[str, Share] | None = None

    @model_validator(mode="after")
    def _check_mix(self) -> Self:
        if self.mix is not None and not any(self.mix.values()):
            raise ValueError("'mix' needs a weight above 0")
        return self


class PhaseChange(PhaseOverrides):
    """`[[phases.changes]]`: new values from one step of a phase on."""

    step: Annotated[Count, Field(ge=2)]  # the first with the new values

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if self.model_fields_set == {"step"}:
            raise ValueError("give a new 'learning_rate', 'mix' or 'within' beside 'step'")
        return self


class PhaseConfig(PhaseOverrides):
    """`[[phases]]`: one phase of training, such as pre-training, long context or chat.

    The planner fills in each key that is left out, mostly from the phase before.
    """

    name: Name = "base"
    context: Annotated[int, Field(ge=2)] | None = None
    batch_tokens: Count | None = None
    steps: Count | None = None
    tokens: Count | None = None
    epochs: PositiveFloat | None = None
    long_weight: PositiveFloat | None = None
    rope_base: Annotated[float, Field(gt=1)] | None = None
    rope_interpolation: Annotated[float, Field(ge=1)] | None = None
    rope_yarn: Annotated[float, Field(ge=1)] | None = None
    rope_original_context: Count | None = None
    usable_context: Count | None = None
    optimizer: OptimizerName | None = None
    schedule: LrSchedule | None = None
    final_learning_rate: NonNegativeFloat | None = None
    warmup_steps: NonNegativeInt | None = None
    decay_steps: Count | None = None
    weight_decay: NonNegativeFloat | None = None
    betas: Betas | None = None
    clip: NonNegativeFloat | None = None
    precision: TrainPrecision | None = None
    trainable: TrainableName = "all"
    lora_rank: PositiveInt | None = None
    lora_alpha: PositiveInt | None = None
    exclude: list[str] | Annotated[str, Field(min_length=1)] | None = None  # ids, or a file of them
    changes: list[PhaseChange] = []

    _sizes = field_validator("context", "batch_tokens", "steps", "tokens", "epochs", "lora_rank")(
        check_size
    )

    @model_validator(mode="after")
    def _check_length_and_changes(self) -> Self:
        lengths = [key for key in ("steps", "tokens", "epochs") if getattr(self, key)]
        if lengths[1:]:
            raise ValueError(f"give '{lengths[0]}' or '{lengths[1]}', not both")
        if self.rope_yarn and self.rope_interpolation:
            raise ValueError("give 'rope_yarn' or 'rope_interpolation', not both")
        if self.rope_original_context and not self.rope_yarn:
            raise ValueError("'rope_original_context' needs 'rope_yarn' beside it")
        if any(a.step >= b.step for a, b in pairwise(self.changes)):
            raise ValueError("list 'changes' in the order of their steps, one for each step")
        if (self.lora_rank or self.lora_alpha) and "lora" not in self.trainable:
            raise ValueError("'lora_rank' and 'lora_alpha' go with trainable = \"lora\"")
        return self


class MonitoringConfig(ConfigModel):
    """`[monitoring]`: checkpoints, validation and logging. None of it changes the model."""

    checkpoint_steps: PositiveInt | None = None
    keep_steps: PositiveInt | None = None
    validation_steps: PositiveInt | None = None
    tensorboard: bool = False
    wandb: Annotated[str, Field(min_length=1)] | None = None  # a project's name


class TrainingConfig(ConfigModel):
    """The part of a recipe that says what is trained, once there are tokens."""

    seed: NonNegativeInt = 1
    model: ModelSettings = ModelSettings()
    phases: Annotated[list[PhaseConfig], Field(min_length=1)] = [PhaseConfig()]
    monitoring: MonitoringConfig = MonitoringConfig()

    @property
    def init(self) -> InitName:
        """How the weights are drawn. A recipe that asks for AdamW gets Llama's way."""
        is_classic = self.model.start or self.phases[0].optimizer == "adamw"
        return self.model.init or ("normal" if is_classic else "induction")

    def context_and_batch(self, number: int) -> tuple[int, int]:
        """Return a phase's context length and tokens per step, given or inherited."""
        context = self.inherited("context", number) or DEFAULT_CONTEXT
        return context, self.batch_tokens(number, context)

    def batch_tokens(self, number: int, context: int, default: int = DEFAULT_BATCH_TOKENS) -> int:
        """Return a phase's tokens per step. An inherited number is rounded down to whole rows."""
        inherited = self.inherited("batch_tokens", number) or default
        return self.phases[number].batch_tokens or max(inherited // context, 1) * context

    def inherited(self, key: str, number: int) -> Any:
        """Return the last value that is given for `key` up to that phase, or None."""
        values = (getattr(phase, key) for phase in self.phases[number::-1])
        return next((value for value in values if value is not None), None)

    @model_validator(mode="after")
    def _check_phases(self) -> Self:
        names = [phase.name.casefold() for phase in self.phases]  # macOS folders ignore case
        for number, name in enumerate(names):
            if name in names[:number]:
                raise ValueError(f"phases[{number}].name: another phase is named '{name}'")
            context, batch_tokens = self.context_and_batch(number)
            if batch_tokens % context:
                raise ValueError(
                    f"phases[{number}].batch_tokens: must be a multiple of the context, such as "
                    f"{max(round(batch_tokens / context), 1) * context} for {context}"
                )
            if self.phases[number].trainable == "all":
                continue
            if not (number or self.model.start):
                raise ValueError(
                    "phases[0].trainable: the frozen weights would be random. Give model.start, "
                    "or train all weights in a phase before this one"
                )
            if self.inherited("precision", number) == "fp8":
                raise ValueError(
                    f'phases[{number}].precision: FP8 cannot freeze weights. Set it to "bf16"'
                )
        return self


class ScoringConfig(ConfigModel):
    """The settings that decide an example's result, apart from the model and the example."""

    protocol: EvalProtocol = "official"
    shots: NonNegativeInt | None = None  # by default the task's own number
    context: Annotated[int, Field(ge=16, le=4_000_000)] | None = None  # by default the model's
    chat: bool | None = None  # by default, if the model is tuned for chat
    precision: EvalPrecision | None = None  # by default bf16 on a GPU that has it, and else fp32


class EvaluateConfig(ScoringConfig):
    """`[evaluate]`, and the options of `quartz eval`."""

    tasks: list[str] = []
    data: str | None = None  # the official downloads; `decontaminate` looks there too
    subjects: list[str] = []
    limit: PositiveInt | None = None  # items of each subject
    phases: list[str] = []  # by default the last


def default_peak_lr(optimizer: str, hidden: int) -> float:
    """Return the default peak learning rate for a model's width.

    It was tuned at a width of 256. At 4,096, AdamW's has fallen to the 3e-4 that Llama had.
    """
    return float(f"{_LR_AT_WIDTH_256[optimizer] * (256 / hidden) ** 0.68:.1e}")
