"""The most floating-point operations a second that a device can do: what MFU is a share of."""

import re
import time
from functools import cache

import torch

from smokyquartz.model.device import mixed_precision

# NVIDIA's figures for dense bf16, in TFLOP/s. The first name that fits counts.
_PUBLISHED = {
    "B200": 2250,
    "H100 NVL|H200 NVL": 835,
    "H100 PCIe|H800 PCIe": 756,
    "H100|H200|H800": 989,
    "A100|A800": 312,
}
_SIZES, _TRIES = {"cpu": 1024, "cuda": 8192}, 4


@cache
def peak_flops(device: torch.device) -> float:
    """The published figure where there is one, or else that of a large matrix product."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    for pattern, teraflops in _PUBLISHED.items():
        if re.search(rf"\b({pattern})\b", name):
            return teraflops * 1e12
    size = _SIZES[device.type]
    with mixed_precision(device):
        square = torch.ones(size, size, device=device)
        square = square @ square  # now in the precision that training uses
    return 2 * size**3 / min(_seconds_to_multiply(square) for _ in range(_TRIES))


def _seconds_to_multiply(square: torch.Tensor) -> float:
    started = time.perf_counter()
    (square @ square)[0, 0].item()
    return time.perf_counter() - started
