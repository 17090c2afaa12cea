"""Read and write a Llama's weights, in Hugging Face folders and in checkpoints.

Only safetensors files are read, so loading a model runs none of its code.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.locate import (
    EMBEDDING_WEIGHT,
    HEAD_WEIGHT,
    MODEL_CONFIG_FILE,
    WEIGHTS_FILE,
    read_model_config,
    weight_files,
)
from smokyquartz.core.store.files import write_json
from smokyquartz.core.store.permissions import follow_umask
from smokyquartz.model.config import ModelConfig, from_hf_config
from smokyquartz.model.llama import Llama

_SHARD_BYTES = 5 * 10**9


class SafetensorsReader:
    """Reads tensors, or some of their rows, from a set of safetensors files.

    A name that several files have is one tensor, sharded by rows in the order of the files.
    """

    def __init__(self, files: Iterable[Path]) -> None:
        self._parts: dict[str, list[Any]] = defaultdict(list)
        for file in files:
            handle: Any = safe_open(file, "pt")
            for name in handle.keys():  # noqa: SIM118 (it is not a dict)
                self._parts[name].append(handle.get_slice(name))

    def rename(self, old: str, new: str) -> None:
        """Give a tensor another name, unless one has that already. Call it before any reading."""
        if old in self._parts and new not in self._parts:
            self._parts[new] = self._parts.pop(old)

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """The full shape of each tensor, over all its shards."""
        shapes = {}
        for name, parts in self._parts.items():
            if shape := parts[0].get_shape():
                shape[0] = sum(part.get_shape()[0] for part in parts)
            shapes[name] = torch.Size(shape)
        return shapes

    def read(self, name: str, rows: slice = slice(0, 2**62)) -> Tensor:
        """Read a tensor as a copy in fp32. Only the requested `rows` are read from the disk."""
        first = self._parts[name][0]
        if not first.get_shape():
            scalar: Tensor = first[...].to(torch.float32, copy=True)
            return scalar
        chunks, offset = [torch.empty(0, *first.get_shape()[1:])], 0
        for part in self._parts[name]:
            count = part.get_shape()[0]
            if (start := max(rows.start - offset, 0)) < (stop := min(rows.stop - offset, count)):
                chunks.append(part[start:stop].float())
            offset += count
        return torch.cat(chunks)


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    """Write a safetensors file, raising OSError for a system error such as a full disk."""
    try:
        save_file(tensors, file, {"format": "pt"})
    except SafetensorError as error:
        # safetensors gives the errno only in its message.
        if errno := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(errno[1]), os.strerror(int(errno[1])), str(file)) from error
        raise
    follow_umask(file)  # safetensors makes it readable by its owner alone


def load_config(folder: Path) -> ModelConfig:
    """Read a Llama folder's `config.json`."""
    return from_hf_config(read_model_config(folder))


def hf_weight_name(name: str) -> str:
    """Convert the name of a weight of `Llama` to its name in transformers."""
    return name if name.startswith("lm_head") else f"model.{name}"


def open_weights(folder: Path, config: ModelConfig) -> SafetensorsReader:
    """Open the weights of a Llama folder or of a sharded checkpoint, and check their shapes."""
    try:
        by_rank = sorted(folder.glob("model-rank-*.safetensors"))
        reader = SafetensorsReader(by_rank or weight_files(folder))
        if config.tie_embeddings:  # either of the two may be the one that was saved
            reader.rename(HEAD_WEIGHT, EMBEDDING_WEIGHT)
        if (count := sum(shape.numel() for shape in reader.shapes.values())) < config.parameters:
            raise ValueError(f"there are {count:,} weights, and not {config.parameters:,}")
        # Extra tensors are allowed, since some folders also hold RoPE tables or a tied head.
        for name, shape in _weight_shapes(config).items():
            if reader.shapes.get(hf_name := hf_weight_name(name)) != shape:
                raise ValueError(f"there is no {hf_name} of the size {list(shape)}")
    except (FileNotFoundError, SafetensorError, ValueError, KeyError) as error:
        raise QuartzError(
            f"Cannot load the weights in {folder}: {str(error)[:300]}\n"
            f"They must be complete safetensors files that match its {MODEL_CONFIG_FILE}."
        ) from error
    return reader


def load_llama(
    folder: Path, config: ModelConfig, device: torch.device, dtype: torch.dtype = torch.float32
) -> Llama:
    """Load a model from a Llama folder or a checkpoint, refusing weights that are not finite."""
    reader = open_weights(folder, config)
    with torch.device("meta"):
        model = Llama(config)
    weights = {
        name: reader.read(hf_weight_name(name)).to(device, dtype) for name in model.state_dict()
    }
    for name, weight in weights.items():
        check_finite(weight, hf_weight_name(name), folder)
    model.load_state_dict(weights, assign=True)
    return model


def load_with_transformers(
    auto_class: Any, folder: Path, dtype: torch.dtype
) -> tuple[Any, list[str]]:
    """Load a model with one of transformers' auto classes, running none of the model's own code.

    Returns it with the names of the weights that the folder lacks, which are then random.
    """
    model, loading_info = auto_class.from_pretrained(
        folder,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=False,
        attn_implementation=None,  # its config could name code to fetch from the Hub and run
        output_loading_info=True,
    )
    return model, sorted(loading_info["missing_keys"])


def check_finite(weight: Tensor, name: str, folder: Path) -> None:
    """Refuse a weight that holds NaN or infinity.

    This is checked on loading, since a bad row of the embeddings shows only when its token occurs.
    """
    # The minimum and the maximum are NaN if any value is, and finding them takes no memory.
    if not all(extreme.isfinite() for extreme in weight.aminmax()):
        raise QuartzError(
            f"The weight {name} in {folder} holds NaN or infinity. "
            "Give a model that has not diverged, such as an earlier checkpoint."
        )


def copy_weights(
    read: Callable[[str], Tensor],
    config: ModelConfig,
    folder: Path,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Copy the weights that `read` gives by name into a Hugging Face folder, sharded if large.

    Only one file's tensors are in memory at a time.
    """
    room = 0
    shards: list[list[str]] = []
    for name, shape in _weight_shapes(config).items():
        if (room := room - dtype.itemsize * shape.numel()) < 0:
            shards.append([])
            room = _SHARD_BYTES - dtype.itemsize * shape.numel()
        shards[-1].append(hf_weight_name(name))
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = (
            f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else WEIGHTS_FILE
        )
        save_tensors({name: read(name).to(dtype) for name in names}, folder / file)
        weight_map |= dict.fromkeys(names, file)
    if shards[1:]:
        size = dtype.itemsize * config.parameters
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        write_json(folder / f"{WEIGHTS_FILE}.index.json", index)


def _weight_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: weight.shape for name, weight in Llama(config).named_parameters()}
