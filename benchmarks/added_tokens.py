"""Add Chinese tokens to SmolLM2-135M, and train it with and without them for equal times.

python benchmarks/added_tokens.py DATA OUT tokens      # token counts on held-out text
python benchmarks/added_tokens.py DATA OUT ARM         # trains one of ARMS, on one thread
python benchmarks/added_tokens.py DATA OUT losses      # bits per byte of the arms that are trained

Every twentieth raw document is held out. The arm `plain` trains all weights at the default learning
rate, and `added` only the embeddings. Times include loading and saving. The losses are of the first
450 bytes of 16 held-out documents in each language.
"""

import json
import math
import shutil
import sys
from pathlib import Path

import torch
from measure import cpu_seconds, print_table, read_records
from transformers import AutoModelForCausalLM

import smokyquartz
from smokyquartz.api.build import Build
from smokyquartz.core.locate import find_model
from smokyquartz.tokens.tokenizer.engine import Tokenizer

BASE, ADDED = "HuggingFaceTB/SmolLM2-135M", 8000
CHINESE = {"zh_wiki": "wiki", "zh_baike": "wiki", "zh_news": "news", "zh_qa": "qa", "zh_web": "web"}
HELD_OUT_EVERY, SCORED_DOCUMENTS, SCORED_BYTES = 20, 16, 450
BATCH = {"context": 512, "batch_tokens": 1024}
# The tokens to add, and the phase, which takes about 75 CPU-seconds. In so short a training, the
# added tokens' arm spends all on the embeddings, at a high learning rate.
ARMS = {
    "plain": (0, {"steps": 17}),
    "added": (ADDED, {"steps": 20, "trainable": "embeddings", "learning_rate": 3e-3}),
}


def held_out(data: Path, name: str) -> list[str]:
    records = read_records(data / f"corpus/{name}.jsonl.zst")
    return [record["text"] for record in records[::HELD_OUT_EVERY]]


def build(data: Path, out: Path, arm: str, until: str) -> Build:
    """Build an arm on the Chinese sources, less the held-out documents and their near copies."""
    out.mkdir(parents=True, exist_ok=True)
    texts = [text for name in CHINESE for text in held_out(data, name)]
    (out / "held-out.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    added, phase = ARMS[arm]
    tables = {
        "sources": {n: {"path": f"corpus/{n}.jsonl.zst", "kind": k} for n, k in CHINESE.items()},
        "validation": {"share": 0, "withhold": str(out / "held-out.jsonl")},
        "model": {"start": BASE},
        "tokenizer": {"chinese": added},
        "phases": [BATCH | phase],
        "monitoring": {"checkpoint_steps": 1000, "keep_steps": 1000},
    }
    recipe = smokyquartz.parse_recipe(tables, data)
    return smokyquartz.build(recipe, out / "run", until=until, retrain=True)


def count_tokens(data: Path, out: Path) -> None:
    build(data, out, "added", "encode")
    old, new = (Tokenizer(f / "tokenizer.json") for f in (find_model(BASE), out / "run/tokenizer"))
    texts = {name: held_out(data, name) for name in CHINESE}
    texts["all Chinese"] = [text for source in texts.values() for text in source]
    texts |= {name: held_out(data, name) for name in ("en_wiki", "en_web", "code")}
    rows = []
    for name, documents in texts.items():
        before, after = (len(tokenizer.encode_batch(documents)[0]) for tokenizer in (old, new))
        rows.append([name, f"{before:,}", f"{after:,}", f"{after / before:.3f}"])
    print_table(["Held-out text", "Tokens before", f"With {ADDED:,} more", "Ratio"], rows)


def train(data: Path, out: Path, arm: str) -> None:
    """Train an arm, and keep its model and its CPU time, with that of loading and saving."""
    build(data, out, arm, "encode")
    torch.set_num_threads(1)
    seconds = cpu_seconds(lambda: build(data, out, arm, "train"), repeats=1)
    steps = read_records(out / "run/models/base/metrics.jsonl")
    shutil.copytree(out / "run/models/base", out / arm, dirs_exist_ok=True)
    (out / arm / "training.json").write_text(json.dumps([len(steps), round(seconds)]))
    print(f"{arm}: {len(steps)} steps in {seconds:.0f} CPU-seconds")


@torch.no_grad()
def bits_per_byte(folder: Path, languages: list[list[str]]) -> list[str]:
    """Score the same beginnings of held-out documents, with transformers in fp32."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, scores = Tokenizer(folder / "tokenizer.json"), []
    for documents in languages:
        nats = size = 0.0
        for document in documents[:: len(documents) // SCORED_DOCUMENTS][:SCORED_DOCUMENTS]:
            text = document.encode()[:SCORED_BYTES].decode(errors="ignore")
            ids = torch.tensor([[tokenizer.bos_id, *tokenizer.encode(text)]])
            nats += model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
            size += len(text.encode())
        scores.append(f"{nats / size / math.log(2):.3f}")
    return scores


def compare_losses(data: Path, out: Path) -> None:
    names = [CHINESE, ["en_wiki", "en_web"]]
    languages = [[text for name in part for text in held_out(data, name)] for part in names]
    rows = [["as published", 0, 0, *bits_per_byte(find_model(BASE), languages)]]
    for arm in [arm for arm in ARMS if (out / arm).exists()]:
        training = json.loads((out / arm / "training.json").read_text())
        rows.append([arm, *training, *bits_per_byte(out / arm, languages)])
    print_table(["Arm", "Steps", "CPU-seconds", "Chinese bits per byte", "English"], rows)


if __name__ == "__main__":
    folders, task = [Path(argument).absolute() for argument in sys.argv[1:3]], sys.argv[3]
    if task in ARMS:
        train(*folders, task)
    else:
        {"tokens": count_tokens, "losses": compare_losses}[task](*folders)
