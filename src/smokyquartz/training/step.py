"""One optimizer step: AdamW on the gradient of a whole batch, gathered in parts that fit."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from smokyquartz.model.attention import within_documents
from smokyquartz.model.device import mixed_precision
from smokyquartz.model.llama import Llama
from smokyquartz.model.loss import summed_loss
from smokyquartz.store.files import Json
from smokyquartz.tokens.phases import PhasePlan
from smokyquartz.tokens.shards import Packed, Piece, batch_digest, read_pieces

_BETAS, _WEIGHT_DECAY, _CLIP = (0.9, 0.95), 0.1, 1.0  # the paper's
_FINAL_RATE_SHARE = 0.1
# Tokens x layers x hidden in one micro-batch, which its activations' memory follows.
_ACTIVATIONS = {"cpu": 2**21, "cuda": 2**27}


def new_optimizer(model: Llama) -> torch.optim.AdamW:
    weights = list(model.parameters())
    groups = [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": _WEIGHT_DECAY},
        {"params": [w for w in weights if w.ndim == 1], "weight_decay": 0.0},  # the norms' gains
    ]
    return torch.optim.AdamW(groups, betas=_BETAS, fused=True)


def learning_rate(plan: PhasePlan, step: int) -> float:
    """A linear warm-up, then a cosine down to a tenth."""
    if step <= plan.warmup_steps:
        return plan.learning_rate * step / plan.warmup_steps
    cosine = math.cos(math.pi * (step - plan.warmup_steps) / (plan.steps - plan.warmup_steps))
    return plan.learning_rate * (_FINAL_RATE_SHARE + (1 - _FINAL_RATE_SHARE) * (1 + cosine) / 2)


def micro_batches(model: Llama, pieces: Iterable[Piece], begin: int) -> Iterator[Packed]:
    """Pieces do not see each other, so a batch can be cut between any two."""
    shape, device = model.shape, model.output_weight.device.type
    most = (
        max(_ACTIVATIONS[device] // (shape.layers * shape.hidden * shape.context), 1)
        * shape.context
    )
    part: list[Piece] = []
    tokens = 0
    for piece in pieces:
        if tokens + piece.length > most:
            yield read_pieces(part, begin)
            part, tokens = [], 0
        part.append(piece)
        tokens += piece.length
    if part:
        yield read_pieces(part, begin)


def run_model(model: Llama, packed: Packed) -> tuple[Tensor, Tensor, Tensor]:
    """The states, the output weight and the targets: what a loss is taken from."""
    inputs, positions, targets = (
        torch.from_numpy(array).to(model.output_weight.device)
        for array in (packed.inputs, packed.positions(), packed.targets)
    )
    return model(inputs, positions, within_documents(packed.lengths)), model.output_weight, targets


def train_step(
    model: Llama, optimizer: torch.optim.Optimizer, parts: Sequence[Packed], rate: float
) -> Json:
    """Update the weights, unless the gradient is not finite, and give the step's metrics."""
    device = model.output_weight.device
    targets = sum(len(packed.targets) for packed in parts)
    loss = torch.zeros((), device=device)
    optimizer.zero_grad()
    for packed in parts:
        with mixed_precision(device):
            share = summed_loss(*run_model(model, packed)) / targets
        torch.autograd.backward(share)
        loss += share.detach()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), _CLIP).item()
    metrics = {"learning_rate": rate, "batch_digest": batch_digest(parts)}
    if not math.isfinite(norm + loss.item()):
        return {"loss": None, "skipped": True} | metrics
    for group in optimizer.param_groups:
        group["lr"] = rate
    optimizer.step()
    return {"loss": loss.item(), "gradient_norm": norm} | metrics
