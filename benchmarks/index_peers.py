"""One peer's CPU time from texts in memory to an index on disk. Run by `index_speed.py`."""

import importlib.util
import json
import os
import sys
import tempfile
import time
from argparse import Namespace
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

import fastokens
import numpy as np


@cache
def tokengrams_core():
    """Only its compiled part: the package's own start imports datasets and transformers."""
    package = importlib.util.find_spec("tokengrams").submodule_search_locations
    return importlib.util.module_from_spec(PathFinder.find_spec("tokengrams", package))


def tokengrams(tokens: Path) -> None:
    tokengrams_core().InMemoryIndex.from_token_file(str(tokens)).save_index(f"{tokens}.index")


def infini_gram(tokens: Path) -> None:
    from infini_gram.indexing import build_sa

    folder = str(tokens.parent)
    sizes = {"worker_id": 0, "shards": 1, "workers": 1, "cpus": 1, "mem": 8, "token_width": 2}
    build_sa(Namespace(save_dir=folder, temp_dir=folder, **sizes))


def clock() -> float:
    return time.process_time() + os.times().children_user + os.times().children_system


def main(peer: str, tokenizer_file: str, shards_file: str) -> None:
    tokenizer = fastokens.Tokenizer.from_json_str(Path(tokenizer_file).read_text())
    shards = json.loads(Path(shards_file).read_text())
    seconds = 0.0
    for texts in shards:
        with tempfile.TemporaryDirectory() as folder:
            started, file = clock(), Path(folder, "tokenized.0")
            ids, offsets = tokenizer.encode_batch_flat(texts, split_special_tokens=True)
            tokens = np.frombuffer(ids, np.int32).astype("<u2")
            np.insert(tokens, np.frombuffer(offsets, np.int64)[:-1], 0xFFFF).tofile(file)
            {"tokengrams": tokengrams, "infini-gram": infini_gram}[peer](file)
            seconds += clock() - started
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
