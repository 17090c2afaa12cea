"""GGUF files in real llama.cpp, against our own tokenizer and model."""

import json
import shutil

import gguf
import numpy as np
import pyarrow as pa
import pytest
import torch
from evaluation_support import lively, tiny_shape, write_model
from family_support import PUBLISHED, write_tiny
from gguf_support import (
    TEMPLATE,
    assert_same_greedy_text,
    assert_same_ids,
    assert_same_probabilities,
    write_tokenizer,
)
from llama_cpp import FULL_PRECISION, find_program, llama_server
from safetensors.torch import load, save_file
from support import sample_texts

from smokyquartz.core.errors import MissingInputError, QuartzError
from smokyquartz.core.locate import find_model
from smokyquartz.data.readers.chat import Turn
from smokyquartz.model.gguf import writer
from smokyquartz.model.gguf.writer import write_gguf
from smokyquartz.tokens.tokenizer.chat_template import ChatTemplate
from smokyquartz.tokens.tokenizer.engine import Tokenizer
from smokyquartz.tokens.tokenizer.extension import extend_tokenizer

LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def model_folder(folder, kind="qwen", template=None, **shape):
    model = lively(tiny_shape(**{"context": 256} | shape))
    rng = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 1:  # norms and biases start out constant, which would hide a mix-up
            weight += 0.3 * torch.randn(weight.shape, generator=rng)
    model.output_weight[690:] = 0  # we never sample the ids that a tokenizer lacks
    write_tokenizer(write_model(folder, model), kind, template)
    for name in ("config.json", "generation_config.json"):
        change_json(folder / name, lambda config: config.update(eos_token_id=2))
    return folder


def change_json(file, change):
    change(value := json.loads(file.read_text("utf-8")))
    file.write_text(json.dumps(value))


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("llama3", {"rope_scaling": LLAMA3, "tie_embeddings": True}),
        ("llama2", {"rope_scaling": LINEAR, "tie_embeddings": False}),
        ("gpt2", {"rope_scaling": YARN | {"attention_factor": 1.5}}),
        ("mistral", {"family": "mistral", "tie_embeddings": False}),
        ("tekken", {"family": "mistral", "head_size": 16}),
        ("cl100k", {"family": "qwen2", "rope_scaling": YARN, "tie_embeddings": False}),
        ("qwen", {"family": "qwen3", "head_size": 16, "rope_base": 1e6}),
    ],
)
def test_llama_cpp_gives_our_ids_probabilities_and_greedy_text(tmp_path, monkeypatch, kind, shape):
    monkeypatch.setattr(writer, "_CHUNK_VALUES", 1)  # a head at a time
    write_gguf(model_folder(tmp_path, kind, **shape), file := tmp_path / "model.gguf", "f32")
    with llama_server(file, *FULL_PRECISION) as server:
        assert_same_ids(server, tmp_path)
        assert_same_probabilities(server, tmp_path, 1e-3)
        assert_same_greedy_text(server, tmp_path)


@pytest.mark.parametrize("kind", ["llama3", "mistral", "qwen"])
def test_llama_cpp_gives_our_ids_with_added_tokens(tmp_path, kind):
    file = model_folder(tmp_path, kind, vocabulary=1200) / "tokenizer.json"
    prose, code = (pa.array(sample_texts(name), pa.large_string()) for name in ("zh", "code"))
    extend_tokenizer(file, prose, code, {"chinese": 400, "code": 100})
    assert Tokenizer(file).vocab_size > 1100
    write_gguf(tmp_path, tmp_path / "model.gguf")
    with llama_server(tmp_path / "model.gguf") as server:
        assert_same_ids(server, tmp_path)


def test_smollm2_with_added_tokens_gives_our_ids_and_text_in_f16(tmp_path):
    find_program("llama-server")
    try:
        folder = shutil.copytree(find_model("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "m")
    except MissingInputError:
        pytest.skip("SmolLM2 cannot be downloaded")
    chinese = pa.array(sample_texts("zh"), pa.large_string())
    added, _ = extend_tokenizer(folder / "tokenizer.json", chinese, chinese[:0], {"chinese": 500})
    weights = load((folder / "model.safetensors").read_bytes())
    old = weights["model.embed_tokens.weight"]
    weights["model.embed_tokens.weight"] = torch.vstack(
        [old, *(old[p].mean(0) for p in added.parts)]
    )
    save_file(weights, folder / "model.safetensors")
    change_json(folder / "config.json", lambda config: config.update(vocab_size=len(old) + 500))
    write_gguf(folder, file := tmp_path / "model.gguf")
    with llama_server(file, "--ctx-size", 256, *FULL_PRECISION) as server:
        assert max(server.tokenize(sample_texts("zh")[0])) >= len(old)
        assert_same_ids(server, folder)
        assert_same_greedy_text(server, folder, 6)
        question = {"role": "user", "content": "What is the capital of France?"}
        reply = server.chat([question], 20)["choices"][0]
    assert reply["message"]["content"] == "The capital of France is Paris."


@pytest.mark.parametrize("kind", ["Qwen3-0.6B", "gpt2", "mistral", "llama2"])
def test_llama_cpp_has_our_chat_prompt_and_stops_where_a_turn_ends(tmp_path, kind):
    if kind in PUBLISHED:  # its template drops old reasoning, whose tags only its config lists
        write_tiny(tmp_path, kind, max_position_embeddings=256)
    else:
        model_folder(tmp_path, kind, TEMPLATE)
    if kind == "gpt2":  # our default template, which has `generation` tags
        write_tokenizer(tmp_path, kind, ChatTemplate(write_tokenizer(tmp_path, kind)).text)
    write_gguf(tmp_path, file := tmp_path / "model.gguf")
    template = ChatTemplate(Tokenizer(tmp_path / "tokenizer.json"))
    turns = [
        Turn("user", "你好"),
        Turn("assistant", "<think>Hm.</think> Hi"),
        Turn("user", "<think>"),
    ]
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    with llama_server(file) as server:
        prompt = server.request("/apply-template", messages=messages)["prompt"]
        assert server.tokenize(prompt, add_special=True) == template.encode_prompt(turns)
        ended = server.complete(prompt, 5, logit_bias=[[template.end_of_turn_id, 100]])
    assert (ended["stop_type"], ended["content"]) == ("eos", "")


@pytest.mark.parametrize(("dtype", "error"), [("f16", 1e-3), ("bf16", 4e-3), ("q8_0", 5e-3)])
def test_matrices_are_rounded_and_vectors_are_exact(tmp_path, dtype, error):
    model_folder(tmp_path, family="qwen2", intermediate=48)
    for name in ("f32", dtype):
        write_gguf(tmp_path, tmp_path / name, name)
    exact, rounded = (gguf.GGUFReader(tmp_path / name).tensors for name in ("f32", dtype))
    for before, after in zip(exact, rounded, strict=True):
        fallback = dtype == "q8_0" and "ffn_down" in after.name  # 48 is no multiple of a block
        expected = "f32" if before.data.ndim == 1 else "f16" if fallback else dtype
        assert after.tensor_type.name.lower() == expected
        values = gguf.dequantize(after.data, after.tensor_type)
        assert np.abs(values - before.data).max() <= error * np.abs(before.data).max()


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"family": "qwen2", "head_size": 16}, "heads do not add up"),
        ({"family": "qwen3", "rope_scaling": LLAMA3}, "Llama 3's RoPE"),
        ({"rope_scaling": YARN | {"beta_fast": 16}}, "beta_fast"),
        ({"vocabulary": 600}, "692 tokens, and its model only 600"),
        ({"context": 2**32}, "32 bits"),
    ],
)
def test_a_model_that_llama_cpp_would_run_wrongly_is_refused(tmp_path, shape, message):
    with pytest.raises(QuartzError, match=message):
        write_gguf(model_folder(tmp_path, **shape), tmp_path / "model.gguf")
    assert not (tmp_path / "model.gguf").exists()


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("qwen", lambda t: t.update(normalizer={"type": "NFKC"}), "normalises text with NFKC"),
        ("qwen", lambda t: t["model"].update(ignore_merges=True), "not a known one"),
        ("qwen", lambda t: t["pre_tokenizer"]["pretokenizers"].pop(0), "not a known one"),
        ("qwen", lambda t: t["model"].update(merges=[]), "no merges"),
        ("qwen", lambda t: t["model"].pop("merges"), "missing or malformed"),
        ("qwen", lambda t: t.update(normalizer=[1]), "missing or malformed"),
        ("mistral", lambda t: t["model"].update(byte_fallback=False), "each byte"),
        ("mistral", lambda t: t["pre_tokenizer"].update(split=True), "Metaspace"),
        ("mistral", lambda t: t["model"].update(type="WordLevel"), "WordLevel"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(tmp_path, kind, change, message):
    change_json(model_folder(tmp_path, kind) / "tokenizer.json", change)
    with pytest.raises(QuartzError, match=f"other token ids.*{message}"):
        write_gguf(tmp_path, tmp_path / "model.gguf")


def test_an_old_tokenizer_file_with_no_model_type_is_bpe(tmp_path):
    write_gguf(model_folder(tmp_path), tmp_path / "typed")
    change_json(tmp_path / "tokenizer.json", lambda t: t["model"].pop("type"))
    write_gguf(tmp_path, tmp_path / "untyped")
    assert (tmp_path / "untyped").read_bytes() == (tmp_path / "typed").read_bytes()


def test_a_damaged_config_is_refused_before_the_vocabulary_is_padded(tmp_path):
    change_json(model_folder(tmp_path) / "config.json", lambda c: c.update(vocab_size=10**17))
    with pytest.raises(QuartzError, match="Cannot load the weights"):
        write_gguf(tmp_path, tmp_path / "model.gguf")
    (tmp_path / "config.json").write_text("[" * 100_000)
    with pytest.raises(QuartzError, match="nests too deeply"):
        write_gguf(tmp_path, tmp_path / "model.gguf")


@pytest.mark.parametrize(("value", "message"), [(1e5, "--dtype bf16"), (np.nan, "NaN")])
def test_weights_that_are_not_finite_in_f16_are_refused(tmp_path, value, message):
    model = lively(tiny_shape())
    model.layers["1"].mlp.up_proj.weight[3, 3] = value
    with pytest.raises(QuartzError, match=message):
        write_gguf(write_model(tmp_path, model), tmp_path / "model.gguf")


def test_the_context_ends_at_a_sliding_window(tmp_path):
    write_gguf(model_folder(tmp_path, family="mistral", sliding_window=100), tmp_path / "file")
    assert gguf.GGUFReader(tmp_path / "file").fields["llama.context_length"].contents() == 100
