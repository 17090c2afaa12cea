import pytest
import torch
from support import new_llama

from smokyquartz.model.attention import within_documents
from smokyquartz.model.shape import Shape
from smokyquartz.training.speed import at_once, side_by_side

SHAPE = Shape(50, 2, 32, 4, 2, 8, 96, True, 16, 1e4)


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def test_threads_side_by_side_give_the_same_gradient_every_time(four_threads):
    model = new_llama(SHAPE, seed=0)
    tokens = torch.randint(50, (5, 17), generator=torch.Generator().manual_seed(0))

    def loss_of(number):
        states = model(tokens[number, :-1], torch.arange(16), within_documents([16]))
        return model.loss(states, tokens[number, 1:])

    total = sum(map(loss_of, range(5)))
    expected = [total, *torch.autograd.grad(total, list(model.parameters()))]
    first, again = (
        [side_by_side(model, loss_of, 5, 4), *(weight.grad for weight in model.parameters())]
        for _ in range(2)
    )
    torch.testing.assert_close(first, expected, atol=1e-4, rtol=1e-4)
    assert all(map(torch.equal, first, again))
    assert torch.get_num_threads() == 4


def test_only_small_work_is_done_side_by_side(four_threads):
    model = new_llama(SHAPE, seed=0)
    assert [at_once(model, sizes) for sizes in ([16], [16] * 3, [16] * 9)] == [1, 2, 4]
    assert at_once(model, [2**20] * 4) == 1
