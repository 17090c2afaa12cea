"""Raw corpus to model with `quartz build`, against a token-unigram model on the same held-out text.

python benchmarks/end_to_end.py DATA RUN

The baseline is a unigram model of each group's own training tokens.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from measure import KINDS, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

import smokyquartz
from smokyquartz.core.store.run import Run
from smokyquartz.model.attention import document_attention
from smokyquartz.model.weights import load_config, load_llama
from smokyquartz.tokens.shards import read_slices, token_shards
from smokyquartz.tokens.tokenizer.engine import Tokenizer
from smokyquartz.training.validation import sample_held_out

CONTEXT = 256
REST = f"""
[tokenizer]
english = 3000
chinese = 4000
code = 500

[model]
layers = 4
hidden = 256
tie_embeddings = true

[[phases]]
context = {CONTEXT}
batch_tokens = 4096
steps = 300
mix = {{ en = 4.5, code = 0.5, zh = 5 }}
"""
PROMPTS = ["The history of the", "据报道，", "def main("]


def write_recipe(data: Path, file: Path) -> dict[str, str]:
    groups, tables = {}, []
    for path in sorted((data / "corpus").iterdir()):
        name = path.name.split(".")[0]
        groups[name] = name[:2] if "_" in name else "code"
        kind = KINDS[name.split("_")[-1]]
        tables.append(
            f'sources.{name} = {{path = "{path}", kind = "{kind}", group = "{groups[name]}"}}'
        )
    file.write_text("\n".join(tables) + REST)
    return groups


def timed(*arguments: object) -> float:
    started = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", "smokyquartz", *map(str, arguments)], check=True, stdout=sys.stderr
    )
    return time.monotonic() - started


def bits_per_byte(run: Path, groups: dict[str, str], tokenizer: Tokenizer) -> list[list[str]]:
    """Each group has a unigram model of its own training tokens, which is the stronger baseline."""
    encoded, rows = Run(run).artifact("encode"), []
    train, held_out = token_shards(encoded, "train"), token_shards(encoded, "validation")
    last = json.loads((run / "models/base/metrics.jsonl").read_text().splitlines()[-1])
    for group in sorted(set(groups.values())):
        names = [name for name in groups if groups[name] == group]
        ids = np.concatenate([shard.read(0, -1) for name in names for shard in train[name]])
        counts = np.bincount(ids, minlength=tokenizer.vocab_size) + 0.5
        pieces = [
            piece for name in names for piece in sample_held_out(held_out[name], tokenizer, CONTEXT)
        ]
        targets = read_slices(pieces, tokenizer.bos_id).targets
        unigram = -np.log2(counts / counts.sum())[targets[targets != tokenizer.eos_id]].sum()
        measured = [last["validation"][name] for name in names]
        size = sum(each["bytes"] for each in measured)
        model = sum(each["bits_per_byte"] * each["bytes"] for each in measured)
        rows.append([group, f"{size:,}", f"{model / size:.3f}", f"{unigram / size:.3f}"])
    return rows


@torch.no_grad()
def logit_gap(folder: Path, tokenizer: Tokenizer) -> float:
    text = " ".join(PROMPTS) * 10
    ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[0]
    assert ids.tolist() == tokenizer.encode(text)
    model = load_llama(folder, load_config(folder), torch.device("cpu"))
    ours = (
        model(ids, torch.arange(len(ids)), document_attention([len(ids)])) @ model.output_weight.T
    )
    return (
        (ours - AutoModelForCausalLM.from_pretrained(folder)(ids[None]).logits[0])
        .abs()
        .max()
        .item()
    )


def main(data: Path, run: Path) -> None:
    run.mkdir(parents=True)
    groups = write_recipe(data, run / "recipe.toml")
    first, second = (timed("build", run / "recipe.toml", "--out", run) for _ in range(2))
    seconds = [[f"{first:.0f}", f"{second:.2f}", f"{timed('--help'):.2f}"]]
    print_table(["build, s", "build again, s", "--help, s"], seconds)
    tokenizer = Tokenizer(run / "tokenizer/tokenizer.json")
    print_table(
        ["bits per byte", "held-out bytes", "model", "unigram"],
        bits_per_byte(run, groups, tokenizer),
    )
    gap = logit_gap(run / "models/base", tokenizer)
    print(f"Logits differ from transformers' by {gap:.1e} at most.")
    for prompt in PROMPTS:
        print(repr(prompt + smokyquartz.generate(run, prompt, max_tokens=40).text))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]))
