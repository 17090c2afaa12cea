import pytest
from evaluation_support import write_benchmarks, write_model

import smokyquartz


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_benchmarks(tmp_path_factory.mktemp("benchmarks"))


@pytest.fixture
def score(tiny_model, data, tmp_path):
    """The result of one task."""

    def score(task, model=tiny_model, **options):
        options = {"data": data, "out": tmp_path / "out", "progress": False} | options
        (result,) = smokyquartz.evaluate(model, task, **options).tasks.values()
        return result

    return score
