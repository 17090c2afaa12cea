import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from smokyquartz.model.attention import within_documents

DEVICES = [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]


def by_definition(lengths, q, k, v):
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    visible = (document[:, None] == document).tril().to(q.device)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@settings(max_examples=12)
@example([256, 100, 156, 1, 511], 1)
@example([3, 2049, 5], 2)
@given(st.lists(st.integers(2, 300), min_size=1, max_size=5), st.sampled_from([1, 2]))
def test_values_and_gradients_are_those_of_a_mask(device, dtype, error, lengths, kv_heads):
    torch.manual_seed(0)
    *inputs, slope = (
        torch.randn(sum(lengths), heads, 16, device=device).to(dtype).requires_grad_()
        for heads in (2, kv_heads, kv_heads, 2)
    )
    ours = within_documents(lengths)("0", *inputs)
    exact = by_definition(lengths, *(x.float() for x in inputs))
    results = ([y, *torch.autograd.grad(y, inputs, slope.to(y.dtype))] for y in (ours, exact))
    for got, wanted in zip(*results, strict=True):
        assert (got.float() - wanted).norm() < error * wanted.norm()
