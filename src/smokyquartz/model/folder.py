"""Read and write the weights of Llama folders. Only safetensors: loading runs no code."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from smokyquartz.errors import QuartzError
from smokyquartz.locate import MODEL_CONFIG_FILE, WEIGHTS_FILE, model_config, weight_files
from smokyquartz.model.llama import Llama
from smokyquartz.model.shape import Shape, from_config
from smokyquartz.model.tensors import StoredTensors, save_tensors
from smokyquartz.store.files import write_json

_SHARD_BYTES = 5 * 10**9


def load_shape(folder: Path) -> Shape:
    return from_config(model_config(folder))


def folder_name(weight: str) -> str:
    """What transformers calls a weight of `Llama`."""
    return weight if weight.startswith("lm_head") else f"model.{weight}"


def open_weights(folder: Path, shape: Shape) -> StoredTensors:
    """Those of a Llama folder, or of a checkpoint that several devices wrote."""
    try:
        by_rank = sorted(folder.glob("model-rank-*.safetensors"))
        stored = StoredTensors(by_rank or weight_files(folder))
        if (held := sum(size.numel() for size in stored.sizes.values())) < shape.parameters:
            raise ValueError(f"there are {held:,} weights, and not {shape.parameters:,}")
        # Some folders also hold RoPE tables, or a tied head.
        for name, size in _sizes(shape).items():
            if stored.sizes.get(found := folder_name(name)) != size:
                raise ValueError(f"there is no {found} of the size {list(size)}")
    except (FileNotFoundError, SafetensorError, ValueError, KeyError) as error:
        raise QuartzError(
            f"Cannot load the weights in {folder}: {str(error)[:300]}\n"
            f"They must be whole safetensors files that fit its {MODEL_CONFIG_FILE}."
        ) from error
    return stored


def load_llama(
    folder: Path, shape: Shape, device: torch.device, dtype: torch.dtype = torch.float32
) -> Llama:
    """The weights in a Llama folder or a checkpoint."""
    stored = open_weights(folder, shape)
    with torch.device("meta"):
        model = Llama(shape)
    weights = {
        name: stored.read(folder_name(name)).to(device, dtype) for name in model.state_dict()
    }
    for name, weight in weights.items():
        check_finite(weight, folder_name(name), folder)
    model.load_state_dict(weights, assign=True)
    return model


def check_finite(weight: Tensor, name: str, folder: Path) -> None:
    """At loading, since a bad row of the embeddings shows only once its token is read."""
    # Either end is NaN if any value is, and they take no memory to find.
    if not all(end.isfinite() for end in weight.aminmax()):
        raise QuartzError(
            f"The weight {name} in {folder} holds NaN or infinity. "
            "Give a model that has not diverged, such as an earlier checkpoint."
        )


def copy_weights(source: Path, shape: Shape, folder: Path) -> None:
    """As one file, or as shards with an index. Only one file's worth is in memory at a time."""
    stored, room = open_weights(source, shape), 0
    shards: list[list[str]] = []
    for name, size in _sizes(shape).items():
        if (room := room - 4 * size.numel()) < 0:
            shards.append([])
            room = _SHARD_BYTES - 4 * size.numel()
        shards[-1].append(folder_name(name))
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = (
            f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else WEIGHTS_FILE
        )
        save_tensors({name: stored.read(name) for name in names}, folder / file)
        files |= dict.fromkeys(names, file)
    if shards[1:]:
        index = {"metadata": {"total_size": 4 * shape.parameters}, "weight_map": files}
        write_json(folder / f"{WEIGHTS_FILE}.index.json", index)


def _sizes(shape: Shape) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: weight.shape for name, weight in Llama(shape).named_parameters()}
