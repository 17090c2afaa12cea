"""Write a model's hyperparameters and weights as a GGUF file, one tensor at a time."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray
from torch import Tensor

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.locate import eos_token_ids, read_model_config
from smokyquartz.core.progress import track
from smokyquartz.model.config import ModelConfig
from smokyquartz.model.gguf.modelfile import modelfile
from smokyquartz.model.gguf.vocabulary import add_tokenizer
from smokyquartz.model.llama import rope_cos_sin, yarn_attention_factor
from smokyquartz.model.weights import check_finite, load_config, open_weights
from smokyquartz.tokens.tokenizer.chat_template import ChatTemplate
from smokyquartz.tokens.tokenizer.engine import Tokenizer, find_tokenizer

_GGUF_FILE = "model.gguf"
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
_FILE_TYPES = {
    "f32": (TensorType.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (TensorType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (TensorType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (TensorType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_CHUNK_VALUES = 2**17  # quantising makes several temporary arrays, which should stay in the cache


@dataclass(frozen=True)
class _Tensor:
    name: str  # in GGUF
    shape: tuple[int, ...]
    type: TensorType
    read: Callable[[slice], Tensor]  # some rows, in fp32

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_to_byte_shape(self.shape, self.type)


def write_gguf_folder(folder: Path, out: Path, dtype: str) -> None:
    """Convert a Hugging Face folder to `model.gguf` in `out`, with a Modelfile for Ollama."""
    out.mkdir(parents=True, exist_ok=True)
    write_gguf(folder, out / _GGUF_FILE, dtype)
    text = modelfile(_GGUF_FILE, *_read_tokenizer(folder))
    (out / "Modelfile").write_text(text, "utf-8")


def write_gguf(folder: Path, file: Path, dtype: str = "f16") -> None:
    """Convert a Hugging Face folder to the GGUF `file`, with matrices in `dtype`.

    Only one converted tensor is in memory at a time. All refusals of the settings and the tokenizer
    come before the file is opened.
    """
    config = load_config(folder)
    architecture = _choose_architecture(config)
    tokenizer, stop_ids = _read_tokenizer(folder)
    matrix_type, file_type = _FILE_TYPES[dtype]
    tensors = _list_tensors(folder, config, architecture, matrix_type)  # which checks the sizes
    with closing(gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[architecture])) as writer:
        writer.add_file_type(file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_hyperparameters(writer, config)
        add_tokenizer(writer, tokenizer, config.vocabulary, stop_ids)
        for tensor in tensors:
            shape = tensor.byte_shape
            writer.add_tensor_info(tensor.name, shape, np.dtype("u1"), prod(shape), tensor.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with track("export", sum(prod(tensor.byte_shape) for tensor in tensors)) as bar:
            for tensor in tensors:
                writer.write_tensor_data(data := _convert(tensor, config.head_size))
                bar.update(bar.done + data.nbytes)


def _read_tokenizer(folder: Path) -> tuple[Tokenizer, list[int]]:
    """Load the tokenizer, and list the ids that end generation: EOS, a turn's end, and others."""
    tokenizer = Tokenizer(find_tokenizer(str(folder), Path.cwd()))
    end_of_turn = [ChatTemplate(tokenizer).end_of_turn_id] if tokenizer.chat_template else []
    configured = sorted(eos_token_ids(read_model_config(folder)))
    ids = dict.fromkeys([tokenizer.eos_id, *end_of_turn, *configured])
    return tokenizer, [token_id for token_id in ids if 0 <= token_id < tokenizer.vocab_size]


def _choose_architecture(config: ModelConfig) -> gguf.MODEL_ARCH:
    """Find llama.cpp's architecture, and refuse the settings that it would ignore or fail on."""
    architecture, scaling = _ARCHITECTURES[config.family], config.rope_scaling or {}
    if config.family == "qwen2" and config.heads * config.head_size != config.hidden:
        problem = "a Qwen2 whose heads do not add up to its hidden size"
    elif scaling.get("rope_type") == "llama3" and architecture != gguf.MODEL_ARCH.LLAMA:
        problem = "a Qwen with Llama 3's RoPE scaling"
    elif (scaling.get("beta_fast", 32), scaling.get("beta_slow", 1)) != (32, 1):
        problem = "YaRN with another beta_fast or beta_slow than 32 and 1"
    elif max(config.max_length, scaling.get("original_max_position_embeddings", 0)) >= 2**32:
        problem = "a context that does not fit in 32 bits"
    else:
        return architecture
    raise QuartzError(f"llama.cpp cannot load {problem}. Use `--format model` for vLLM.")


def _add_hyperparameters(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocabulary)
    writer.add_context_length(config.max_length)  # so no sliding window is needed
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.hidden)
    writer.add_feed_forward_length(config.intermediate)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_base)
    if not (scaling := config.rope_scaling) or scaling["rope_type"] == "llama3":
        return  # Llama 3's scaling is a tensor
    writer.add_rope_scaling_type(gguf.RopeScalingType(scaling["rope_type"]))
    writer.add_rope_scaling_factor(scaling["factor"])
    if scaling["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(int(scaling["original_max_position_embeddings"]))
        if "attention_factor" in scaling:  # llama.cpp multiplies this key by the usual factor
            usual = yarn_attention_factor({"factor": scaling["factor"]})
            writer.add_rope_scaling_attn_factors(scaling["attention_factor"] / usual)


def _list_tensors(
    folder: Path, config: ModelConfig, architecture: gguf.MODEL_ARCH, matrix_type: TensorType
) -> list[_Tensor]:
    reader = open_weights(folder, config)
    names = gguf.get_tensor_name_map(architecture, config.layers)

    def read(name: str, rows: slice) -> Tensor:
        check_finite(weight := reader.read(name, rows), name, folder)
        if architecture == gguf.MODEL_ARCH.LLAMA and name.split(".")[-2] in ("q_proj", "k_proj"):
            # For a Llama, llama.cpp rotates adjacent dimensions, where we rotate (i, i + D/2).
            halves = weight.reshape(-1, 2, config.head_size // 2, config.hidden)
            return halves.transpose(1, 2).reshape(weight.shape)
        return weight

    tensors = []
    for name, shape in reader.shapes.items():
        gguf_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if not gguf_name or "rotary" in name or (config.tie_embeddings and "lm_head" in name):
            continue
        tensor_type = TensorType.F32 if len(shape) == 1 else matrix_type
        if shape[-1] % gguf.GGML_QUANT_SIZES[tensor_type][0]:  # a row must be whole blocks
            tensor_type = TensorType.F16
        tensors.append(_Tensor(gguf_name, tuple(shape), tensor_type, partial(read, name)))
    if config.rope_scaling and config.rope_scaling["rope_type"] == "llama3":
        factors = _rope_frequencies(replace(config, rope_scaling=None)) / _rope_frequencies(config)
        tensors.append(
            _Tensor("rope_freqs.weight", tuple(factors.shape), TensorType.F32, factors.__getitem__)
        )
    return tensors


def _rope_frequencies(config: ModelConfig) -> Tensor:
    """Read RoPE's frequencies off its angles at position 1."""
    cos, sin = rope_cos_sin(config, torch.ones(1))
    return torch.atan2(sin, cos)[0, 0, config.head_size // 2 :]


def _convert(tensor: _Tensor, head_size: int) -> NDArray[np.uint8]:
    """Convert a tensor to its bytes in GGUF, reading a few whole heads' rows at a time."""
    if len(tensor.shape) == 1:
        return tensor.read(slice(0, tensor.shape[0])).numpy().view(np.uint8)
    data = np.empty(tensor.byte_shape, np.uint8)
    step = max(_CHUNK_VALUES // tensor.shape[1] // head_size, 1) * head_size
    for start in range(0, len(data), step):
        weight = tensor.read(rows := slice(start, start + step))
        if tensor.type == TensorType.F16:
            if not (weight := weight.half()).abs().max().isfinite():
                raise QuartzError(f"{tensor.name} is out of F16's range. Use --dtype bf16.")
            data[rows] = weight.numpy().view(np.uint8)
        else:
            data[rows] = gguf.quantize(weight.numpy(), tensor.type).view(np.uint8)
    return data
