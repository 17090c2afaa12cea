"""Tasks that are cut into shards while they run."""

import os

import pytest

from smokyquartz.core.store.artifacts import Store
from smokyquartz.core.store.cache_key import CacheKey
from smokyquartz.core.store.files import SpillBuffer
from smokyquartz.core.store.stage import Cutter, ShardPiece, ShardTask, StageContext
from smokyquartz.core.workers import Executor

LETTERS = "abcdefghijkl"


def make_letters(store, executor, texts, fail_at=None):
    """Make a shard of each letter. Return their facts, and the texts that this process cut."""
    cut_here = []

    def cut(text):
        cut_here.append(text)
        for letter in text:
            buffer = SpillBuffer([letter.encode()])
            yield ShardPiece(buffer, 1, letter == text[-1], buffer)

    def write(buffer, folder):
        letter = b"".join(buffer.read()).decode()
        if letter == fail_at:
            raise ValueError(letter)
        spilled = [path for path in store.scratch.iterdir() if path.is_file()]
        return {"letter": letter, "spilled": len(spilled), "id": os.urandom(8).hex()}

    tasks = [ShardTask(CacheKey("part", 1, {"text": t}), t, len(t), Cutter(cut, 2)) for t in texts]
    with store.writing(store.root, wait=False):
        shards = StageContext(store, executor).make_shards(write, tasks, "test")
        assert not any(path.is_file() for path in store.scratch.iterdir())
    return [shard.facts for shard in shards], cut_here


@pytest.mark.parametrize("workers", [1, 2])
def test_a_cut_task_resumes_and_is_then_found_without_its_input(tmp_path, workers):
    store, texts = Store(tmp_path), [LETTERS, "mn", "op"]
    with Executor(1, store.scratch) as alone, pytest.raises(ValueError, match="e"):
        make_letters(store, alone, texts, fail_at="e")
    before = {shard.facts["id"] for shard in store.find_all("part")}
    assert len(before) == 4
    with Executor(workers, store.scratch, least_bytes=0) as executor:
        facts, cut_here = make_letters(store, executor, texts)
        assert make_letters(store, executor, texts) == (facts, [])
    assert "".join(shard["letter"] for shard in facts) == "".join(texts)
    assert {shard["id"] for shard in facts[:4]} == before
    assert cut_here == (texts if workers == 1 else [LETTERS])  # workers cut the short ones
    assert max(shard["spilled"] for shard in facts) <= (0 if workers == 1 else 2 * workers)
