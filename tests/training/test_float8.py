"""FP8 training, in torchao's emulation and through the CPU's own `_scaled_mm`."""

import os
import signal
import sys
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from evaluation_support import lively
from safetensors.torch import load_file
from support import RECIPE, metrics, new_llama, write_project
from torch.utils._python_dispatch import TorchDispatchMode

from smokyquartz import QuartzError, build
from smokyquartz.model.config import ModelConfig
from smokyquartz.tokens.shards import PackedBatch
from smokyquartz.training import loop, speed, step
from smokyquartz.training.checkpoints import init_model_weights
from smokyquartz.training.optimizer import build_optimizer
from smokyquartz.training.parallel.context import ParallelContext
from smokyquartz.training.parallel.dims import ParallelDims
from smokyquartz.training.parallel.sharding import parallelize
from smokyquartz.training.speed import check_float8, compile_model, convert_to_float8
from smokyquartz.training.step import EMPTY_MICRO_BATCH, forward_micro_batch, train_step

pytest.importorskip("torchao")

CPU, GPU = torch.device("cpu"), torch.device("cuda")
CONFIG = ModelConfig(200, 2, 32, 4, 2, 8, 96, False, context=64, rope_base=1e4)
PRODUCTS = 7 * CONFIG.layers
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def packed(*lengths):
    tokens = np.random.default_rng(sum(lengths)).zipf(1.3, sum(lengths) + 1) % CONFIG.vocabulary
    return PackedBatch(tokens[:-1], tokens[1:], list(lengths))


MICRO_BATCHES = [packed(40, 24), packed(5, 32), EMPTY_MICRO_BATCH]  # 64, 37 and 2 tokens


def pretend_gpu(monkeypatch, name="NVIDIA H100", capability=(9, 0)):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _=None: name)


def in_fp8(device=CPU):
    convert_to_float8(model := new_llama(CONFIG, 1), device)
    return model


def losses(model, optimizer="adamw", steps=3):
    optimizer = build_optimizer(model, optimizer)
    return [train_step(model, optimizer, MICRO_BATCHES, 3e-3)["loss"] for _ in range(steps)]


class ScaledProducts(TorchDispatchMode):
    """Records the operands' types of each `_scaled_mm`, and refuses what cuBLAS refuses."""

    def __init__(self):
        super().__init__()
        self.operands = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind.__module__.startswith("torchao") for kind in types):
            return NotImplemented  # they come back here as plain tensors
        if op is torch.ops.aten._scaled_mm.default:
            a, b = args[:2]
            assert (a.shape[1] % 16, b.shape[1] % 16, a.stride(1), b.stride(0)) == (0, 0, 1, 1)
            self.operands.append((a.dtype, b.dtype))
        return op(*args, **kwargs or {})


def test_a_gpu_multiplies_every_layer_in_fp8_and_the_emulation_agrees(monkeypatch):
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(step, "cpu_concurrency", lambda *_: 1)  # Dispatch modes are thread-local.
    with ScaledProducts() as seen:
        actual = losses(in_fp8(GPU), steps=2)
    passes = 2 * len(MICRO_BATCHES) * PRODUCTS
    assert seen.operands.count((E4M3, E4M3)) == passes
    assert seen.operands.count((E5M2, E4M3)) == 2 * passes == len(seen.operands) - passes
    assert actual == pytest.approx(losses(in_fp8(), steps=2), abs=5e-3)


def test_the_emulation_rounds_both_operands_to_e4m3():
    def rounded(values):
        scale = 448 / values.abs().max()
        return (values * scale).to(E4M3).float() / scale

    linear = in_fp8().layers["0"].mlp.up_proj
    x = torch.randn(37, CONFIG.hidden, generator=torch.Generator().manual_seed(0))
    exact = x @ linear.weight.T
    torch.testing.assert_close(linear(x), rounded(x) @ rounded(linear.weight).T)
    assert 0.01 < (linear(x) - exact).norm() / exact.norm() < 0.06


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_loss_tracks_the_unquantized_one(optimizer):
    exact, actual = losses(new_llama(CONFIG, 1), optimizer, 15), losses(in_fp8(), optimizer, 15)
    assert exact[-1] < exact[0] - 1
    assert actual != exact
    assert actual == pytest.approx(exact, abs=0.05)


def test_validation_measures_the_unquantized_model_with_its_biases():
    plain, converted = (lively(replace(CONFIG, family="qwen2")) for _ in range(2))
    convert_to_float8(converted, CPU)
    with torch.no_grad():
        actual, exact = (
            forward_micro_batch(model, MICRO_BATCHES[1], None, ParallelContext(CPU))[0]
            for model in (converted, plain)
        )
    assert torch.equal(actual, exact)


def test_threads_and_activation_checkpointing_change_nothing(monkeypatch):
    monkeypatch.setattr(step, "cpu_concurrency", lambda *_: 1)
    expected = losses(in_fp8())
    parallelize(recomputing := in_fp8(), ParallelContext(CPU, ParallelDims(recompute=True)))
    init_model_weights(recomputing, None, 1, ParallelContext(CPU))
    assert losses(recomputing) == pytest.approx(expected, abs=1e-4)
    monkeypatch.setattr(step, "cpu_concurrency", lambda *_: 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    assert losses(in_fp8()) == pytest.approx(expected, abs=5e-3)


def test_all_layers_share_full_graphs_for_any_number_of_tokens(monkeypatch):
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(step, "cpu_concurrency", lambda *_: 1)
    graphs, real_compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(
        torch, "compile", lambda f: real_compile(f, backend=backend, fullgraph=True)
    )
    compile_model(model := in_fp8(GPU))
    try:
        assert losses(model, steps=2) == pytest.approx(losses(in_fp8(GPU), steps=2), abs=0.01)
    finally:
        torch.compiler.reset()
    # Two halves of a block and the loss: for the first size, and then for any unaligned one.
    assert len(graphs) == 6


def test_an_old_gpu_is_refused(monkeypatch):
    pretend_gpu(monkeypatch, "NVIDIA A100", (8, 0))
    with pytest.raises(QuartzError, match=r"8\.9 or more.*A100 has 8\.0"):
        check_float8(CONFIG, GPU)
    pretend_gpu(monkeypatch, "NVIDIA L40S", (8, 9))
    check_float8(CONFIG, GPU)


def test_sizes_that_cublas_cannot_multiply_are_named():
    with pytest.raises(QuartzError, match="intermediate is 100, kv_heads x the head size is 8"):
        check_float8(replace(CONFIG, intermediate=100, kv_heads=1), CPU)


@pytest.mark.parametrize(
    ("module", "message"),
    [("torchao", r"smokyquartz\[fp8\]"), ("torchao.float8", "does not load with torch")],
)
def test_a_missing_or_broken_torchao_is_named(monkeypatch, module, message):
    speed._linear_converter.cache_clear()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(QuartzError, match=message):
        in_fp8()


FP8_RECIPE = RECIPE.replace("steps = 30", 'steps = 30\nprecision = "fp8"')


@pytest.fixture(scope="module")
def fp8_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    build(write_project(folder, FP8_RECIPE), folder / "run", until="train", progress=False)
    return folder / "run"


def test_a_build_says_that_it_emulates_and_resumes_exactly(fp8_run, tmp_path, monkeypatch, capsys):
    recipe, steps = write_project(tmp_path, FP8_RECIPE), count(1)

    def stopping_step(*arguments):
        if next(steps) == 13:
            os.kill(os.getpid(), signal.SIGTERM)
        return train_step(*arguments)

    monkeypatch.setattr(loop, "train_step", stopping_step)
    with pytest.raises(SystemExit):
        build(recipe, tmp_path / "run", until="train")
    assert "FP8 is emulated" in capsys.readouterr().err
    build(recipe, tmp_path / "run", until="train", progress=False)
    assert next(steps) == 35
    for phase in ("base", "long"):
        assert metrics(tmp_path / "run", phase) == metrics(fp8_run, phase)


def test_the_model_is_a_plain_llama_close_to_that_of_bf16(fp8_run, built_run):
    transformers = pytest.importorskip("transformers")
    actual, plain = (
        {
            name: (w.shape, w.dtype)
            for name, w in load_file(run / "models/long/model.safetensors").items()
        }
        for run in (fp8_run, built_run)
    )
    assert actual == plain
    _, problems = transformers.LlamaForCausalLM.from_pretrained(
        fp8_run / "models/long", output_loading_info=True
    )
    assert not any(problems.values())
    ours, exact = ([line["loss"] for line in metrics(run)] for run in (fp8_run, built_run))
    assert ours != exact
    assert ours == pytest.approx(exact, abs=0.1)


def test_fsdp2_trains_as_one_process_does(fp8_run, tmp_path):
    recipe = write_project(tmp_path, FP8_RECIPE[: FP8_RECIPE.rindex("[[phases]]")])
    build(recipe, tmp_path / "run", until="train", devices=2, recompute=True, progress=False)
    sharded, alone = ([line["loss"] for line in metrics(r)] for r in (tmp_path / "run", fp8_run))
    assert sharded == pytest.approx(alone, abs=0.1)
