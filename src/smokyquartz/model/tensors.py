"""Tensors in safetensors files, read a part at a time."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file(tensors, file, {"format": "pt"})
    except SafetensorError as error:
        # The system's error, such as a full disk, is only in its text.
        if number := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(file)) from error
        raise


class StoredTensors:
    """Where several files have a name, they hold that tensor's rows in the files' order."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._parts: dict[str, list[Any]] = defaultdict(list)
        for file in files:
            opened: Any = safe_open(file, "pt")
            for name in opened.keys():  # noqa: SIM118 (it is no dict)
                self._parts[name].append(opened.get_slice(name))

    @cached_property
    def sizes(self) -> dict[str, torch.Size]:
        sizes = {}
        for name, parts in self._parts.items():
            if size := parts[0].get_shape():
                size[0] = sum(part.get_shape()[0] for part in parts)
            sizes[name] = torch.Size(size)
        return sizes

    def read(self, name: str, rows: slice = slice(0, 2**62)) -> Tensor:
        """A copy in fp32. Only the rows that are asked for are read from the disk."""
        first = self._parts[name][0]
        if not first.get_shape():
            number: Tensor = first[...].to(torch.float32, copy=True)
            return number
        wanted, at = [torch.empty(0, *first.get_shape()[1:])], 0
        for part in self._parts[name]:
            count = part.get_shape()[0]
            if (start := max(rows.start - at, 0)) < (stop := min(rows.stop - at, count)):
                wanted.append(part[start:stop].float())
            at += count
        return torch.cat(wanted)
