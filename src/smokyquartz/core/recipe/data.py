"""The recipe's settings for the data stages, and the base class of all its tables.

Each `*_FORMAT` lists the keys that go into cache keys.
"""

import codecs
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from smokyquartz.core.errors import suggestion
from smokyquartz.core.serialization import Serializer

# Other trainers' names for our keys. The nearest spelling would mislead: it is 'learning_rate'
# for 'min_learning_rate'.
_SYNONYMS = {
    r"(?=.*(lr|learning_rate|eta))(.*_)?(min|minimum|final|end|floor)(_.*)?": "final_learning_rate",
    r"((max|peak|base)_)?(lr|learning_rate)": "learning_rate",
    r"(lr|learning_rate)_(schedule|scheduler|decay_style|decay_type).*": "schedule",
    r".*clip.*|max_(grad_)?norm": "clip",
    r"(adam_)?beta_?[12]": "betas",
    r".*epochs?": "epochs",
    r"wd": "weight_decay",
    r"(max_)?(seq|sequence)_len(gth)?|max_length|cutoff_len|block_size": "context",
    r"(use_)?lora|finetuning_type|adapter": "trainable",
    r"(.*_)?batch_size|gradient_accumulation.*": "batch_tokens",
}
# Keys that belong in another table, or that have no one counterpart.
_ADVICE = {
    r"seed|decontaminate": "It is a top-level key: move it above the first [table].",
    r"(pretrained_)?model_name(_or_path)?|base_model": "For that, set 'start' in [model].",
    r"vocab(ulary)?(_size)?": "For that, set 'english', 'chinese' and 'code' in [tokenizer].",
}


def _check_name(name: str) -> str:
    if not name.strip(". ") or not name.isprintable() or "/" in name or "\\" in name:
        raise ValueError("a name becomes part of ids and paths: it needs text, and no slash")
    return name


def check_size(size: float | None) -> float | None:
    """Refuse a size beyond TOML's integers, which would overflow in planning."""
    if size and size >= 2**63:
        raise ValueError("this number is too large")
    return size


Name = Annotated[str, AfterValidator(_check_name)]
# TOML reads 1.1e12 as a float.
Count = Annotated[
    int,
    Field(gt=0),
    BeforeValidator(lambda n: int(n) if type(n) is float and n.is_integer() else n),
]
Share = Annotated[float, Field(ge=0, le=1)]


class ConfigModel(BaseModel):
    """A frozen table of a recipe. Unknown keys are errors that suggest the nearest known one.

    Types are strict, so that `layers = true` is an error and not one layer.
    """

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {cls._hint(str(key))}")
        return table

    @classmethod
    def _hint(cls, key: str) -> str:
        for pattern, advice in _ADVICE.items():
            if re.fullmatch(pattern, key):
                return advice
        intended = next(
            (our_key for pattern, our_key in _SYNONYMS.items() if re.fullmatch(pattern, key)), key
        )
        if intended != key and intended not in cls.model_fields:
            return f"For that, set '{intended}' in a [[phases]] table."
        return suggestion(intended, cls.model_fields)


SourceKind = Literal[
    "web", "news", "wiki", "book", "poem", "qa", "exam", "paper", "code", "chat", "verbatim"
]
FileFormat = Literal["json", "csv", "tsv", "text", "lines", "paragraphs", "html"]
NonEmptyStr = Annotated[str, Field(min_length=1)]
# Where the files are is no part of a cache key.
READING_FORMAT = Serializer(
    optional={
        **dict.fromkeys(["revision", "limit", "kind", "format", "text", "url", "likes"]),
        "encoding": "utf-8",
        "max_record_mb": 64.0,
        "skip_damaged": False,
    }
)


class SourceReadingConfig(ConfigModel):
    """The keys of a source that say where its records are and how to read them."""

    path: NonEmptyStr | Annotated[list[NonEmptyStr], Field(min_length=1)] | None = None
    hub: NonEmptyStr | None = None
    config: NonEmptyStr | None = None
    split: NonEmptyStr | None = None
    revision: NonEmptyStr | None = None
    limit: PositiveInt | None = None
    kind: SourceKind | None = None
    format: FileFormat | None = None
    text: NonEmptyStr | None = None
    url: NonEmptyStr | None = None
    likes: NonEmptyStr | None = None
    encoding: str = "utf-8"
    max_record_mb: Annotated[float, Field(gt=0, le=1000)] = 64.0
    skip_damaged: bool = False

    @property
    def max_record_bytes(self) -> int:
        return int(self.max_record_mb * 10**6)

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f"'{encoding}' is not an encoding, such as utf-8 or gb18030") from None
        return codecs.lookup(encoding).name.removesuffix("-sig")

    @model_validator(mode="after")
    def _check_path_or_hub(self) -> Self:
        if (self.path is None) == (self.hub is None):
            raise ValueError("give either `path` (files) or `hub` (a data set's name)")
        if self.path and (self.config or self.revision):
            raise ValueError("`config` and `revision` go with `hub`, not with `path`")
        if self.path and self.split not in (None, "all", "train", "validation", "test"):
            raise ValueError("with `path`, `split` is train, validation, test or all")
        return self


Preset = Literal["gopher", "c4", "fineweb", "basic", "none"]
CLEANING_FORMAT = Serializer(
    optional={
        "preset": None,
        "rules": {},
        "edits": {},
        "languages": None,
        "min_likes": None,
        "score_field": None,
        "mask": True,
        "block_urls": [],
        "block_lists": [],
        "functions": [],
        "function_files": [],
    }
)


def _check_function_name(reference: str) -> str:
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError(f"write a function as 'file.py:name' (not {reference!r})")
    return reference


class SourceCleaningConfig(ConfigModel):
    """The keys of a source that say how it is cleaned."""

    preset: Preset | None = None  # takes the place of the kind's rules and edits
    rules: dict[str, bool | float] = {}  # a rule's name: its threshold, or false for off
    edits: dict[str, bool] = {}  # an edit's name: on or off
    languages: list[str] | None = None  # ISO 639-1 codes; Chinese and English if not given
    min_likes: NonNegativeInt | None = None  # by default 3 for Chinese Q&A
    score_field: str | None = None  # a score that the records carry, in place of the scorer's
    mask: bool = True
    block_urls: list[str] = []  # domains, and URLs with a path
    block_lists: list[str] = []  # files of those, one to a line
    functions: list[
        Annotated[str, AfterValidator(_check_function_name)]
    ] = []  # the user's own rules
    function_files: list[NonEmptyStr] = []  # the files that those read or import

    @property
    def key_settings(self) -> dict[str, Any]:
        """These settings as they go into a cache key."""
        return CLEANING_FORMAT.dump(self)

    def sets_rule(self, rule: str) -> bool:
        """Test whether the source itself turns the rule on or gives it a threshold."""
        return self.rules.get(rule, False) is not False

    def without_rule(self, rule: str) -> Self:
        """Return a copy of the settings in which the rule is not named."""
        return self.model_copy(update={"rules": {n: v for n, v in self.rules.items() if n != rule}})

    @property
    def files(self) -> list[str]:
        """The user's files that these keys name."""
        rule_files = (reference.rpartition(":")[0] for reference in self.functions)
        return [*self.block_lists, *rule_files, *self.function_files]


SourcesOrPaths = str | list[str]  # names of the recipe's sources, or files
QUALITY_FORMAT = Serializer(["label", "good_labels", "sample"])


# Each origin of a scorer, and the other keys that go with it.
_QUALITY_KEYS_WITH = {
    "good": ["raw", "sample"],
    "labelled": ["label", "good_labels", "sample"],
    "path": [],
}


class QualityConfig(ConfigModel):
    """`[quality]`: what the quality scorer is trained on, or where a trained one is."""

    good: SourcesOrPaths = []
    raw: SourcesOrPaths = []  # negative examples; the web sources if not given
    labelled: SourcesOrPaths = []
    label: str | None = None  # the field of `labelled` to predict
    good_labels: list[str | bool | float] = []  # without these, a label is a number
    sample: PositiveInt = 20_000  # documents from each of `good`, `raw` and `labelled`
    path: str | None = None  # a finished scorer to use instead

    @model_validator(mode="after")
    def _check_one_origin(self) -> Self:
        origins = [key for key in _QUALITY_KEYS_WITH if getattr(self, key)]
        if len(origins) != 1:
            raise ValueError("give one of 'good', 'labelled' and 'path'")
        if others := sorted(self.model_fields_set - {*origins, *_QUALITY_KEYS_WITH[origins[0]]}):
            raise ValueError(f"'{others[0]}' does not go with '{origins[0]}'")
        if self.labelled and not self.label:
            raise ValueError("'labelled' needs 'label', the field that holds the label or score")
        return self


DEDUP_FORMAT = Serializer(["enabled", "similarity", "verify"], {"fold_scripts": True})
VALIDATION_FORMAT = Serializer(["share", "max_documents"])


class SourceDedupConfig(ConfigModel):
    """The keys of a source that deduplication reads."""

    compare_only: bool = False  # it loses no document, and other sources lose their copies


class DedupConfig(ConfigModel):
    """`[dedup]`: exact and MinHash near-duplicate removal."""

    enabled: bool = True
    similarity: Annotated[float, Field(ge=0.3, le=1)] = 0.8
    verify: bool = True  # false is the paper's rule: any shared LSH bucket makes a near copy
    fold_scripts: bool = True  # Traditional and Simplified characters compare as equal
    against: str | list[str] = []  # earlier runs
    memory_gb: PositiveFloat = 2  # for each worker; it changes nothing that is built


class ValidationConfig(ConfigModel):
    """`[validation]`: the held-out split."""

    share: Share = 0.01  # of each source's documents
    max_documents: PositiveInt = 1000  # for each source
    withhold: str | list[str] = []  # files of more text whose near copies are not trained on


TOKENIZER_PARTS = ("english", "chinese", "code")  # in the order in which they are trained
TOKENIZER_FORMAT = Serializer([*TOKENIZER_PARTS, "sample_mb"])


class TokenizerConfig(ConfigModel):
    """`[tokenizer]`: the vocabulary budgets of a BPE tokenizer to train, or an existing one."""

    english: NonNegativeInt = 32_000
    chinese: NonNegativeInt = 32_000
    code: NonNegativeInt = 4_000
    sample_mb: Annotated[float, Field(gt=0, le=1000)] = 200.0  # offsets in it are 32-bit
    path: str | None = None  # an existing tokenizer to use instead

    _sizes = field_validator("english", "chinese", "code")(check_size)

    @model_validator(mode="after")
    def _check_trained_or_given(self) -> Self:
        if self.path is not None and (others := sorted(self.model_fields_set - {"path"})):
            raise ValueError(f"'path' names a finished tokenizer, so leave out '{others[0]}'")
        return self


class IndexConfig(ConfigModel):
    """`[index]`: the suffix-array index that `trace` searches."""

    enabled: bool | None = None  # unset, it follows the size of the corpus
