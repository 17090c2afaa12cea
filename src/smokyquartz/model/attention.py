"""Attention that stays inside each packed document."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from smokyquartz.model.llama import Attend


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, T, D]
    mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)
    return mixed.squeeze(0).transpose(0, 1)


def within_documents(lengths: Sequence[int]) -> Attend:
    """Causal attention that stays inside each of these consecutive runs of tokens."""

    # One call for each document does only the work that counts, where a mask would do all of it.
    def attend(_: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.is_cpu:  # where torch's attention is faster in fp32 than in bf16
            q, k, v = q.float(), k.float(), v.float()
        documents = zip(*(torch.split(x, list(lengths)) for x in (q, k, v)), strict=True)
        with torch.autocast("cpu", enabled=False):
            return torch.cat([attention(q, k, v, None, causal=True) for q, k, v in documents])

    return attend
