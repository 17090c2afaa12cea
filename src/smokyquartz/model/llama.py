"""Llama: RMSNorm, RoPE, SwiGLU and grouped-query attention, with transformers' names for weights.

Tokens come as one flat run of T. Which of them see each other is up to the `Attend` function that
is passed in, so packed training and cached generation use the same model.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from smokyquartz.model.device import in_working_precision
from smokyquartz.model.loss import cross_entropy, summed_loss
from smokyquartz.model.rope import rotate, rotation
from smokyquartz.model.shape import Shape

# (layer, queries [T, heads, D], keys [T, kv_heads, D], values [T, kv_heads, D]) -> [T, heads, D]
Attend = Callable[[str, Tensor, Tensor, Tensor], Tensor]


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        gains = self.weight.to(x.dtype)
        if x.is_cuda:
            with torch.autocast("cuda", enabled=False):  # under which torch 2.13 gives fp32
                return F.rms_norm(x, self.normalized_shape, gains, self.eps)
        # A CPU has no kernel for it, and torch would copy x to fp32 and back.
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float().square()
        return x * torch.rsqrt(squares / len(gains) + self.eps).to(x.dtype) * gains


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.q_proj = nn.Linear(shape.hidden, shape.heads * shape.head_size, bias=False)
        self.k_proj = nn.Linear(shape.hidden, shape.kv_heads * shape.head_size, bias=False)
        self.v_proj = nn.Linear(shape.hidden, shape.kv_heads * shape.head_size, bias=False)
        self.o_proj = nn.Linear(shape.heads * shape.head_size, shape.hidden, bias=False)

    def project(self, x: Tensor, turn: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.head_size))  # [T, heads, D]
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        return rotate(q, *turn), rotate(k, *turn), v


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden, shape.intermediate, bias=False)
        self.up_proj = nn.Linear(shape.hidden, shape.intermediate, bias=False)
        self.down_proj = nn.Linear(shape.intermediate, shape.hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


class Block(nn.Module):
    """In two halves that can be compiled, around an attention whose shapes change every step."""

    def __init__(self, shape: Shape, layer: str) -> None:
        super().__init__()
        self.layer = layer
        self.input_layernorm = Norm(shape.hidden, shape.norm_eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = Norm(shape.hidden, shape.norm_eps)
        self.mlp = FeedForward(shape)

    def forward(self, x: Tensor, turn: tuple[Tensor, Tensor], attend: Attend) -> Tensor:
        return self.after_attention(x, attend(self.layer, *self.before_attention(x, turn)))

    def before_attention(self, x: Tensor, turn: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        return self.self_attn.project(self.input_layernorm(x), turn)

    def after_attention(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + self.self_attn.o_proj(mixed.flatten(-2))
        out: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return out


class Llama(nn.Module):
    """A pipeline's stage sets `embed_tokens` or `norm` to None, and drops the others' layers."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        # Weights are filled in later. Drawing these on the meta device would import the compiler.
        table = torch.empty(shape.vocabulary, shape.hidden)
        self.embed_tokens = nn.Embedding(shape.vocabulary, shape.hidden, _weight=table)
        # By name, so that a layer keeps its weights' names when others are on another device.
        self.layers = nn.ModuleDict({n: Block(shape, n) for n in map(str, range(shape.layers))})
        self.norm = Norm(shape.hidden, shape.norm_eps)
        if not shape.tie_embeddings:
            self.lm_head = nn.Linear(shape.hidden, shape.vocabulary, bias=False)
        self.cross_entropy = cross_entropy  # here, so that it can be compiled with the blocks

    @property
    def output_weight(self) -> Tensor:
        """[vocabulary, hidden]. Callers take logits only where, and as many as, they need."""
        return (self.lm_head if hasattr(self, "lm_head") else self.embed_tokens).weight

    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[T] tokens, or the states of the stage before, at [T] positions to [T, hidden] states."""
        if self.embed_tokens is not None:
            x = in_working_precision(self.embed_tokens(x))
        turn = rotation(self.shape, positions)
        for block in self.layers.values():
            x = block(x, turn, attend)
        states: Tensor = x if self.norm is None else self.norm(x)
        return states

    def loss(self, states: Tensor, targets: Tensor) -> Tensor:
        """The sum to train on. A target below 0 has no part in it."""
        return summed_loss(states, self.output_weight, targets, self.cross_entropy)
