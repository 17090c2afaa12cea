"""A Hugging Face sequence classifier as a teacher, such as FineWeb-Edu's."""

import math
import re
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from smokyquartz.core.errors import QuartzError, suggestion
from smokyquartz.core.locate import MODEL_CONFIG_FILE, resolve_path_or_hub, weight_files
from smokyquartz.core.store.files import digest_file, digest_json
from smokyquartz.data.labelling.labels import UNREADABLE, Answer
from smokyquartz.model.device import best_device, explain_out_of_memory, generation_dtype
from smokyquartz.model.weights import load_with_transformers

_TOKENIZER_FILES = ["tokenizer.json", "vocab.txt", "vocab.json", "merges.txt", "*.model"]
_FILES = ["model*.safetensors*", "*config.json", "*tokens*.json", *_TOKENIZER_FILES]
_MAX_TOKENS = 8192  # where the model states no limit
_BATCH_SIZE = 16
_SORTED_TOGETHER = 16 * _BATCH_SIZE  # texts, so that those of a batch need little padding
_NUMBERED_CLASS = re.compile(r"(?:LABEL_)?(\d+(?:\.\d+)?)(?: stars?)?", re.IGNORECASE)


class ClassifierTeacher:
    """Scores texts with a regression head's output, or with the expected value of the class.

    `classes` gives classes their values, and those that it leaves out are worth 0. Classes that are
    named by numbers need none. The model reads as many tokens of a text as it has positions.
    """

    def __init__(self, name: str, classes: Mapping[str, float] | None) -> None:
        folder = resolve_path_or_hub(name, Path.cwd(), _FILES, _is_complete)
        self._device = best_device()
        self._model, self._tokenizer = _load(name, folder, generation_dtype(self._device))
        config = self._model.config
        values = _class_values(
            name, [config.id2label[i] for i in range(config.num_labels)], classes
        )
        self._values = torch.tensor(values)
        positions = getattr(config, "max_position_embeddings", _MAX_TOKENS)
        self._max_tokens = min(self._tokenizer.model_max_length, positions, _MAX_TOKENS)
        # A decoder finds each text's last token by the padding's id.
        can_pad = self._tokenizer.pad_token_id is not None
        can_pad &= self._tokenizer.pad_token_id == getattr(config, "pad_token_id", None)
        self._batch_size = _BATCH_SIZE if can_pad else 1
        self.name = name
        self.digest = digest_json([[*map(digest_file, weight_files(folder))], values])[:16]

    def score(self, texts: Sequence[str]) -> Generator[tuple[int, Answer]]:
        """Yield each text's position and its answer."""
        with explain_out_of_memory("scoring texts", "Lower --max-characters."):
            self._model.to(self._device)
            order = sorted(range(len(texts)), key=lambda i: (i // _SORTED_TOGETHER, len(texts[i])))
            for start in range(0, len(order), self._batch_size):
                batch = order[start : start + self._batch_size]
                yield from zip(batch, self._score_batch([texts[i] for i in batch]), strict=True)

    @torch.inference_mode()
    def _score_batch(self, texts: list[str]) -> list[Answer]:
        inputs = self._tokenizer(
            texts,
            padding=len(texts) > 1,
            padding_side="right",
            truncation=True,
            max_length=self._max_tokens,
            return_tensors="pt",
        )
        outputs = self._model(**inputs.to(self._device)).logits.float().cpu()  # (texts, classes)
        if self._model.config.problem_type == "multi_label_classification":
            outputs = outputs.sigmoid()
        elif len(self._values) > 1 and self._model.config.problem_type != "regression":
            outputs = outputs.softmax(-1)
        scores, lengths = (
            (outputs @ self._values).tolist(),
            inputs["attention_mask"].sum(1).tolist(),
        )
        return [
            Answer(round(score, 4), input_tokens=length)
            if math.isfinite(score)
            else Answer(None, UNREADABLE, str(score), length)
            for score, length in zip(scores, lengths, strict=True)
        ]


def _is_complete(folder: Path) -> bool:
    has_tokenizer = any(next(folder.glob(name), None) for name in _TOKENIZER_FILES)
    files = [folder / MODEL_CONFIG_FILE, *weight_files(folder)]
    return has_tokenizer and all(file.exists() for file in files)


def _load(name: str, folder: Path, dtype: torch.dtype) -> tuple[Any, Any]:
    """Load a classifier and its tokenizer with transformers, running none of the model's code."""
    if not _is_complete(folder):
        raise QuartzError(
            f"{name} lacks {MODEL_CONFIG_FILE}, safetensors weights or a tokenizer's files."
        )
    try:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer
    except ImportError:
        raise QuartzError(
            "A classifier needs transformers: pip install 'smokyquartz[transformers]'"
        ) from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        model, missing = load_with_transformers(AutoModelForSequenceClassification, folder, dtype)
    except Exception as error:  # each architecture fails in its own way
        raise QuartzError(
            f"transformers cannot load {name} as a sequence classifier: {str(error)[:300]}"
        ) from error
    if missing:
        raise QuartzError(
            f"{name} is not a trained classifier: it has no {missing[0]}. To have a chat model "
            "score texts, serve it and give --endpoint."
        )
    return model.eval(), tokenizer


def _class_values(name: str, labels: list[str], given: Mapping[str, float] | None) -> list[float]:
    """Return what each output of the head adds to the score."""
    if given:
        if unknown := [label for label in given if label not in labels]:
            hint = suggestion(unknown[0], labels)
            raise QuartzError(f"--class: {name} has no class '{unknown[0]}'. {hint}")
        if not all(isinstance(value, int | float) for value in given.values()):
            raise QuartzError("--class: write NAME=NUMBER.")
        return [float(given.get(label, 0)) for label in labels]
    if len(labels) == 1:
        return [1.0]
    numbers = [float(match[1]) for label in labels if (match := _NUMBERED_CLASS.fullmatch(label))]
    if len(numbers) < len(labels):
        raise QuartzError(
            f"Say what the classes of {name} are worth, as in --class {labels[-1]}=1. "
            f"They are: {', '.join(labels)}."
        )
    return numbers
