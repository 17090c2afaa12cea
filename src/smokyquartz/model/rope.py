"""Rotary position embeddings."""

import math

import torch
from torch import Tensor

from smokyquartz.model.shape import Shape


def rotation(shape: Shape, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and signed sines, [T, 1, D]. In fp32: bf16 cannot tell 100,000 from 100,001."""
    # Made on the CPU, so that every device has the same. The copy does not wait for the device.
    frequencies = _frequencies(shape).to(positions.device, non_blocking=True)
    angles = positions[:, None, None].float() * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn value i of each head of [T, heads, D] together with value i + D/2."""
    return torch.addcmul(x * cos.to(x.dtype), x.roll(x.shape[-1] // 2, -1), sin.to(x.dtype))


def _frequencies(shape: Shape) -> Tensor:
    exponents = torch.arange(0, shape.head_size, 2, dtype=torch.float32) / shape.head_size
    frequencies: Tensor = 1.0 / shape.rope_base**exponents
    if not (scaling := shape.rope_scaling):
        return frequencies
    slowed: Tensor = frequencies / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return slowed
    # Llama 3 slows the waves that were longer than its first context, and blends in between.
    turns = scaling["original_max_position_embeddings"] / (2 * math.pi / frequencies)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    blended: Tensor = (1 - kept) * slowed + kept * frequencies
    return blended
