"""Run a model for evaluation: our Llama, or any other decoder through transformers."""

import copy
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from smokyquartz.core.errors import QuartzError
from smokyquartz.evaluation.requests import LikelihoodRequest
from smokyquartz.model.device import out_of_memory_location
from smokyquartz.model.generation import DecodeBatch
from smokyquartz.model.kv_cache import (
    KVCache,
    LlamaDecodeBatch,
    attention_dtype,
    common_prefix_length,
    prefill_chunk_size,
    to_device,
)
from smokyquartz.model.llama import Llama
from smokyquartz.model.matmul import linear
from smokyquartz.model.weights import check_finite, load_with_transformers

_MAX_CHUNK_TOKENS, _MIN_CHUNK_COLUMNS = (
    4096,
    64,
)  # per pass: any token may need logits
# All but cuDNN, which torch prefers on recent GPUs. On B200 it silently corrupts the decoding of
# models with under 8 KV heads: https://github.com/pytorch/pytorch/issues/193893
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Backend(Protocol):
    """What `EvalModel` needs of a model: prefill, log-probabilities and decoding."""

    device: torch.device
    weight_bytes: int
    bytes_per_token: int  # in the KV cache
    is_packed: bool  # whether rows of any lengths are batched unpadded, on one copy of the prefix

    def prefill(self, prefix: list[int]) -> None:
        """Fill the KV cache with the prefix that all later prompts continue."""

    def log_probabilities(
        self, requests: Sequence[LikelihoodRequest], check_greedy: bool
    ) -> Tensor:
        """Score each token of each continuation, concatenated, as [tokens, 2].

        A row has the token's log-probability, and 1 if `check_greedy` finds it the likeliest.
        """

    def start_decoding(self, prompts: Sequence[list[int]]) -> tuple[DecodeBatch, list[int]]:
        """Prefill the prompts, and return the batch to decode and each row's delay.

        The delay is the number of decoding steps in which the row is still fed its prompt.
        """


class LlamaBackend:
    """Runs our own Llama, with rows packed and the prefix's KV cache shared between them."""

    is_packed = True

    def __init__(self, model: Llama) -> None:
        self._prefix_cache, self._weight, config = KVCache(model), model.output_weight, model.config
        self.device = self._prefix_cache.device
        self.weight_bytes = sum(weight.nbytes for weight in model.parameters())
        values = 2 * config.layers * config.kv_heads * config.head_size
        self.bytes_per_token = values * attention_dtype(self._weight).itemsize

    def prefill(self, prefix: list[int]) -> None:
        self._prefix_cache.prefill(prefix)

    def start_decoding(self, prompts: Sequence[list[int]]) -> tuple[DecodeBatch, list[int]]:
        return LlamaDecodeBatch(self._prefix_cache, prompts), [0] * len(prompts)

    @torch.inference_mode()
    def log_probabilities(
        self, requests: Sequence[LikelihoodRequest], check_greedy: bool
    ) -> Tensor:
        """Run each prompt once, with its continuations as branches that attend only to it.

        Tokens with which all the continuations start, as PIQA's often do, are run once as well.
        """
        rows, branches, positions, targets = [], [], [], []
        start = 0
        for prompt, continuations in requests:
            first = continuations[0]
            shared = min(common_prefix_length(first, tokens[:-1]) for tokens in continuations)
            row = [*prompt, *first[:shared]]
            branch, trunk = [0] * len(row), range(start + len(prompt) - 1, start + len(row))
            for number, tokens in enumerate(continuations, 1):
                offset, own = start + len(row), tokens[shared:-1]
                positions += [*trunk, *range(offset, offset + len(own))]
                row += own
                branch += [number] * len(own)
                targets += tokens
            rows.append(row)
            branches.append(branch)
            start += len(row)
        has_branches = any(branch[-1] > 1 for branch in branches)
        hidden = self._prefix_cache.forward(rows, branches if has_branches else None)
        return self._target_log_probs(hidden, positions, targets, check_greedy)

    def _target_log_probs(
        self, hidden: Tensor, positions: list[int], targets: list[int], check_greedy: bool
    ) -> Tensor:
        """Compute each target's log-probability from the hidden state at its position."""
        distinct, inverse = np.unique(positions, return_inverse=True)
        hidden, weight = hidden[to_device(distinct, self.device)], self._weight
        log_normalizers, likeliest = [], []
        for chunk in torch.split(hidden, prefill_chunk_size(self.device) // 4):
            logits = linear(chunk, weight).float()
            log_normalizers.append(logits.logsumexp(-1))
            likeliest += [logits.argmax(-1)] if check_greedy else []
        # A target's own logit is taken in fp32: rounded to bf16, options would often tie.
        rows, ids = to_device(inverse, self.device), to_device(targets, self.device)
        logits = torch.linalg.vecdot(hidden[rows].float(), weight[ids].float())
        is_greedy = torch.cat(likeliest)[rows] == ids if check_greedy else torch.zeros_like(ids)
        return torch.stack([logits - torch.cat(log_normalizers)[rows], is_greedy.float()], 1)


class TransformersBackend:
    """Runs any other architecture through transformers, with no left padding or attention mask."""

    is_packed = False

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self._model = device, _load_transformers_model(folder, dtype).to(device)
        # Releases of transformers 5 differ in this name, and ignore the one that they do not know.
        arguments = inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"
        config = self._model.config.get_text_config()
        _, cache = self.forward(to_device([0, 0], device)[None], None)
        # An encoder loads too, and would see the answer.
        if cache is None or not hasattr(config, "num_attention_heads"):
            raise QuartzError(f"{folder} is not a transformer decoder. Give a model that is.")
        self.bytes_per_token = _cache_bytes_per_token(cache, config, dtype)
        self.weight_bytes: int = self._model.get_memory_footprint()
        self._prefix_cache: Any = None

    def prefill(self, prefix: list[int]) -> None:
        self._prefix_cache = None
        if prefix:
            _, self._prefix_cache = self.forward_chunked(to_device(prefix, self.device)[None])

    def forward_chunked(self, tokens: Tensor) -> tuple[Tensor, Any]:
        """Run tokens after the prefix in chunks. Return each row's last logits and the cache."""
        cache = self._expand_prefix_cache(len(tokens))
        for chunk in self._chunks(tokens):
            logits, cache = self.forward(chunk, cache)
        return logits, cache

    def _chunks(self, tokens: Tensor) -> tuple[Tensor, ...]:
        """Split a batch by columns, since activations and logits far outweigh its KV cache."""
        max_tokens = min(prefill_chunk_size(self.device), _MAX_CHUNK_TOKENS)
        return torch.split(tokens, max(max_tokens // len(tokens), _MIN_CHUNK_COLUMNS), 1)

    @torch.inference_mode()
    def forward(
        self, tokens: Tensor, cache: Any, positions: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """Run one forward pass, and return logits and the KV cache.

        The logits are those at `positions` of the flattened tokens, or else of each row's last
        token.
        """

        def select(_: object, inputs: tuple[Tensor, ...]) -> Tensor:
            return (
                inputs[0][None, :, -1]
                if positions is None
                else inputs[0].flatten(0, 1)[None, positions]
            )

        # The hook selects the LM head's inputs, so any logit cap or scale still applies.
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(select), sdpa_kernel(_SDPA_BACKENDS):
            out = self._model(tokens, use_cache=True, **{self._cache_name: cache})
        return out.logits[0], out.get(self._cache_name)

    @torch.inference_mode()
    def _expand_prefix_cache(self, count: int) -> Any:
        """Copy the prefix's KV cache for each of `count` rows, as transformers requires."""
        cache = copy.deepcopy(self._prefix_cache)
        if cache is not None:
            cache.reorder_cache(to_device([0] * count, self.device))
        return cache

    def log_probabilities(
        self, requests: Sequence[LikelihoodRequest], check_greedy: bool
    ) -> Tensor:
        """Run one right-padded row for each continuation, in chunks of columns."""
        rows: dict[tuple[int, ...], int] = {}  # single-token options share one row
        longest = max(len(r.prompt) + max(map(len, r.continuations)) - 1 for r in requests)
        scored = []
        for prompt, continuations in requests:
            for tokens in continuations:
                number = rows.setdefault((*prompt, *tokens[:-1]), len(rows))
                scored += [(number, *target) for target in enumerate(tokens, len(prompt) - 1)]
        numbers, columns, targets = np.array(scored).T
        padded = [token for row in rows for token in (*row, *[0] * (longest - len(row)))]
        ids = to_device(padded, self.device).view(len(rows), longest)
        cache, result = (
            self._expand_prefix_cache(len(rows)),
            torch.zeros(len(scored), 2, device=self.device),
        )
        for chunk in self._chunks(ids):
            in_chunk = np.flatnonzero((columns >= 0) & (columns < chunk.shape[1]))
            positions = to_device(
                numbers[in_chunk] * chunk.shape[1] + columns[in_chunk], self.device
            )
            logits, cache = self.forward(chunk, cache, positions)
            log_probs = logits.log_softmax(-1, dtype=torch.float32)
            at, wanted = (to_device(x, self.device) for x in (in_chunk, targets[in_chunk]))
            result[at, 0] = log_probs.gather(1, wanted[:, None])[:, 0]
            if check_greedy:
                result[at, 1] = (logits.argmax(-1) == wanted).float()
            columns -= chunk.shape[1]
        return result

    def start_decoding(self, prompts: Sequence[list[int]]) -> tuple[DecodeBatch, list[int]]:
        shortest = min(map(len, prompts))
        return _LockstepRows(self, prompts), [len(prompt) - shortest for prompt in prompts]


class _LockstepRows:
    """A decode batch whose rows all have the same length.

    The shortest prompt's length is prefilled. A longer prompt is then fed token by token, in place
    of what was sampled.
    """

    def __init__(self, backend: TransformersBackend, prompts: Sequence[list[int]]) -> None:
        self._backend, shortest, longest = backend, min(map(len, prompts)), max(map(len, prompts))
        padded = [token for row in prompts for token in (*row, *[-1] * (longest - len(row)))]
        tokens = to_device(padded, backend.device).view(len(prompts), longest)
        self._unread = tokens[:, shortest:]
        self.logits, self._cache = backend.forward_chunked(tokens[:, :shortest])

    def decode_step(self, tokens: Tensor) -> None:
        if self._unread.shape[1]:
            tokens = self._unread[:, 0].where(self._unread[:, 0] >= 0, tokens)
            self._unread = self._unread[:, 1:]
        self.logits, self._cache = self._backend.forward(tokens[:, None], self._cache)

    @torch.inference_mode()
    def keep_rows(self, rows: list[int]) -> None:
        kept = to_device(rows, self._backend.device)
        self._unread = self._unread[kept]
        self._cache.reorder_cache(kept)


def _cache_bytes_per_token(cache: Any, config: Any, dtype: torch.dtype) -> int:
    """Measure a filled KV cache, since each architecture configures its head size differently."""
    layers = getattr(cache, "layers", [])
    tensors = (getattr(layer, name, None) for layer in layers for name in ("keys", "values"))
    # Each is [1, kv_heads, tokens, head_dim].
    if sizes := [
        t.nbytes // t.shape[2] for t in tensors if t is not None and t.ndim == 4 and t.numel()
    ]:
        return int(sum(sizes))
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return int(2 * config.num_hidden_layers * kv_heads * head_dim * dtype.itemsize)


def _load_transformers_model(folder: Path, dtype: torch.dtype) -> Any:
    """Load a causal LM with transformers, running none of the model's own code."""
    try:
        from transformers import AutoModelForCausalLM
    except ImportError:
        raise QuartzError(
            f"{folder} is not a model that runs without transformers: "
            "pip install 'smokyquartz[transformers]'"
        ) from None
    try:
        model, missing = load_with_transformers(AutoModelForCausalLM, folder, dtype)
    except Exception as error:  # each architecture fails in its own way
        if out_of_memory_location(error):
            raise
        raise QuartzError(
            f"transformers cannot load {folder} as a language model: {str(error)[:300]}\n"
            "It needs safetensors weights and a built-in architecture: no code of its own is run."
        ) from error
    if missing:
        raise QuartzError(
            f"The weights in {folder} lack {missing[0]}. Give a whole language model."
        )
    for name, weight in model.requires_grad_(False).named_parameters():
        check_finite(weight, name, folder)
    return model
