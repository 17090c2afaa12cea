"""A published Llama beside transformers: logits, greedy text, chat, and more training on Chinese.

python benchmarks/published_model.py DATA RUN
"""

import sys
from pathlib import Path

import pyarrow.parquet as pq
import torch
from measure import print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

import smokyquartz
from smokyquartz.locate import find_model
from smokyquartz.model.attention import within_documents
from smokyquartz.model.folder import load_llama, load_shape

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The history of the", "据报道，", "def main("]
TALK = [{"role": "user", "content": "What is smoky quartz? 烟晶是什么？"}]
CPU, NEW_TOKENS, CONTEXT = torch.device("cpu"), 24, 256


@torch.no_grad()
def agreement() -> list[list[object]]:
    tokenizer = AutoTokenizer.from_pretrained(find_model(BASE))
    theirs = AutoModelForCausalLM.from_pretrained(find_model(BASE), dtype=torch.float32)
    ids = tokenizer(" ".join(PROMPTS) * 8, return_tensors="pt").input_ids
    llama = load_llama(find_model(BASE), load_shape(find_model(BASE)), CPU)
    states = llama(ids[0], torch.arange(ids.shape[1]), within_documents([ids.shape[1]], CPU))
    gap = states @ llama.output_weight.T - theirs(ids).logits[0]
    same = 0
    for prompt in PROMPTS:
        asked = tokenizer(prompt, return_tensors="pt")
        said = theirs.generate(**asked, max_new_tokens=NEW_TOKENS, do_sample=False)
        ours = smokyquartz.generate(BASE, prompt, max_tokens=NEW_TOKENS, temperature=0)
        same += ours.tokens == said[0, asked.input_ids.shape[1] :].tolist()

    tokenizer = AutoTokenizer.from_pretrained(find_model(INSTRUCT))
    theirs = AutoModelForCausalLM.from_pretrained(find_model(INSTRUCT), dtype=torch.float32)
    asked = tokenizer.apply_chat_template(TALK, add_generation_prompt=True, return_tensors="pt")
    said = theirs.generate(**asked, max_new_tokens=NEW_TOKENS, do_sample=False)
    answer = tokenizer.decode(said[0, asked.input_ids.shape[1] :], skip_special_tokens=True)
    reply = smokyquartz.chat(INSTRUCT, TALK, max_tokens=NEW_TOKENS, temperature=0)
    return [
        ["Largest difference in logits", f"{gap.abs().max():.1e}"],
        [f"Prompts with the same {NEW_TOKENS} greedy tokens", f"{same} of {len(PROMPTS)}"],
        ["The same greedy chat reply", reply.text == answer],
    ]


@torch.no_grad()
def held_out_loss(folder: Path, run: Path) -> float:
    """By transformers, on the openings of the held-out documents."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, nats, count = AutoTokenizer.from_pretrained(folder), 0.0, 0
    for row in pq.read_table(run / "corpus", filters=[("split", "=", "validation")]).to_pylist():
        ids = tokenizer(row["text"], return_tensors="pt").input_ids[:, :CONTEXT]
        nats += model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        count += ids.shape[1] - 1
    return nats / count


def main(data: Path, run: Path) -> None:
    print_table(["Beside transformers", ""], agreement())
    tables = {
        "sources": {"zh": {"path": "corpus/zh_wiki.jsonl.zst", "kind": "wiki"}},
        "validation": {"max_documents": 8},
        "model": {"start": BASE},
        "phases": [{"context": CONTEXT, "batch_tokens": 2 * CONTEXT, "steps": 16}],
        "monitoring": dict.fromkeys(["checkpoint_steps", "keep_steps", "validation_steps"], 16),
    }
    smokyquartz.build(smokyquartz.parse_recipe(tables, data), run, until="train")
    folders = {"before": find_model(BASE), "after": run / "models/base"}
    losses = [f"{held_out_loss(folder, run):.3f}" for folder in folders.values()]
    print_table(["Held-out Chinese", *folders], [["Nats per token", *losses]])


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
