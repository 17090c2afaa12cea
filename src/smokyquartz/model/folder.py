"""Read and write Hugging Face Llama folders. Only JSON and safetensors: loading runs no code."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from smokyquartz.errors import QuartzError
from smokyquartz.locate import (
    MODEL_CONFIG_FILE,
    WEIGHTS_FILE,
    find_model,
    model_config,
    weight_files,
)
from smokyquartz.model.llama import Llama
from smokyquartz.model.shape import Shape, from_config, save_config

__all__ = ["WEIGHTS_FILE", "find_model", "save_config"]


def save_tensors(tensors: dict[str, torch.Tensor], file: Path) -> None:
    try:
        save_file(tensors, file, {"format": "pt"})
    except SafetensorError as error:  # it hides the system's error, such as a full disk
        raise QuartzError(f"Cannot write {file.name}: {error}. Finished steps are kept.") from error


def save_weights(model: Llama, folder: Path) -> None:
    named = {
        name if name.startswith("lm_head") else f"model.{name}": weight
        for name, weight in model.state_dict().items()
    }
    save_tensors(named, folder / WEIGHTS_FILE)


def load_shape(folder: Path) -> Shape:
    return from_config(model_config(folder))


def load_llama(folder: Path, shape: Shape, device: torch.device) -> Llama:
    """The weights in `folder`, in fp32."""
    with torch.device("meta"):
        model = Llama(shape)
    wanted = model.state_dict().keys()  # some folders also hold RoPE tables, or a tied head
    try:
        weights = {
            short: weight.to(device, torch.float32, copy=True)  # not a view of the mapped file
            for file in weight_files(folder)
            for name, weight in load_file(file).items()
            if (short := name.removeprefix("model.")) in wanted
        }
        model.load_state_dict(weights, assign=True)
    except (FileNotFoundError, SafetensorError, RuntimeError, ValueError, KeyError) as error:
        raise QuartzError(
            f"Cannot load the weights in {folder}: {str(error)[:300]}\n"
            f"They must be whole safetensors files that fit its {MODEL_CONFIG_FILE}."
        ) from error
    return model
