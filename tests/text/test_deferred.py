import numpy as np

from smokyquartz.text.kernel import inline, kernel, step


@inline
def doubled(value):
    return 2 * value


@step
def total(values):
    result = 0
    for value in values:
        result += doubled(value)
    return result


@kernel
def outer(values):
    return total(values) + 1


def test_numba_takes_a_deferred_function_for_its_own_and_inlines_it():
    assert outer(np.arange(4)) == 13
    assert outer(values=np.arange(2)) == 3
    assert not doubled._declared.signatures
