"""Where a model runs, and in what precision."""

import ctypes
import os
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def mixed_precision(device: torch.device) -> torch.autocast:
    """bf16 matrix products where the hardware has them. Emulated, they are slower than fp32."""
    if os.environ.get("QUARTZ_FP32") == "1":  # to compare layouts or devices beyond rounding
        native = False
    elif device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities()
        native = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=native)


def in_working_precision(tensor: torch.Tensor) -> torch.Tensor:
    """In bf16 where that is what `mixed_precision` computes in."""
    device = tensor.device.type
    is_mixed = device != "meta" and torch.is_autocast_enabled(device)
    return tensor.to(torch.get_autocast_dtype(device)) if is_mixed else tensor


def keep_freed_memory() -> None:
    """Stop glibc from handing freed tensors back, only to fault their pages in again next step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it takes
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_ARENA_MAX, 1)  # the other threads' arenas ignore that threshold
