"""Compile a model's arithmetic, where training is long enough to win the time back."""

import shutil
from typing import Any

import torch

from smokyquartz.model.llama import Llama

# Parameters x tokens.
_WORTH_COMPILING = {"cpu": 3e13, "cuda": 5e15}


def speed_up(model: Llama, tokens: int, device: torch.device) -> None:
    """`tokens` are those that this device is about to train on."""
    work = tokens * sum(weight.numel() for weight in model.parameters())
    if work >= _WORTH_COMPILING[device.type] and shutil.which("g++"):
        compile_parts(model)


def compile_parts(model: Any) -> None:
    """All blocks share the compiled code, so this takes as long for 32 layers as for one."""
    for block in model.layers.values():
        block.before_attention = torch.compile(block.before_attention)
        block.after_attention = torch.compile(block.after_attention)
    model.cross_entropy = torch.compile(model.cross_entropy)
