"""Compare a published Llama with transformers, and continue its pre-training on Chinese.

python benchmarks/published_model.py DATA RUN

The loss is transformers', in fp32, on the first 256 tokens of 16 held-out articles. The interval is
Student's, paired by article.
"""

import sys
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq
import torch
from measure import print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

import smokyquartz
from smokyquartz.api.ablation.results import paired_interval
from smokyquartz.core.locate import find_model
from smokyquartz.model.attention import document_attention
from smokyquartz.model.weights import load_config, load_llama

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The history of the", "据报道，", "def main("]
CONVERSATION = [{"role": "user", "content": "What is smoky quartz? 烟晶是什么？"}]
CPU, NEW_TOKENS, PREFIX_TOKENS = torch.device("cpu"), 24, 256
# About as many tokens as a CPU core trains on in ten minutes, in enough steps for AdamW's averages.
PHASE = {"steps": 48, "batch_tokens": 2048}


@torch.no_grad()
def agreement() -> list[list[object]]:
    tokenizer = AutoTokenizer.from_pretrained(find_model(BASE))
    theirs = AutoModelForCausalLM.from_pretrained(find_model(BASE), dtype=torch.float32)
    ids = tokenizer(" ".join(PROMPTS) * 8, return_tensors="pt").input_ids
    llama = load_llama(find_model(BASE), load_config(find_model(BASE)), CPU)
    states = llama(ids[0], torch.arange(ids.shape[1]), document_attention([ids.shape[1]]))
    gap = states @ llama.output_weight.T - theirs(ids).logits[0]
    same = 0
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        outputs = theirs.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        ours = smokyquartz.generate(BASE, prompt, max_tokens=NEW_TOKENS, temperature=0)
        same += ours.tokens == outputs[0, inputs.input_ids.shape[1] :].tolist()

    tokenizer = AutoTokenizer.from_pretrained(find_model(INSTRUCT))
    theirs = AutoModelForCausalLM.from_pretrained(find_model(INSTRUCT), dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(
        CONVERSATION, add_generation_prompt=True, return_tensors="pt"
    )
    outputs = theirs.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    answer = tokenizer.decode(outputs[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    reply = smokyquartz.chat(INSTRUCT, CONVERSATION, max_tokens=NEW_TOKENS, temperature=0)
    return [
        ["Largest difference in logits", f"{gap.abs().max():.1e}"],
        [f"Prompts with the same {NEW_TOKENS} greedy tokens", f"{same} of {len(PROMPTS)}"],
        ["The same greedy chat reply", reply.text == answer],
    ]


@torch.no_grad()
def held_out_losses(folder: Path, run: Path) -> list[float]:
    """Compute, with transformers, the mean loss over a prefix of each held-out document."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(find_model(BASE))
    table = pq.read_table(run / "corpus", filters=[("split", "=", "validation")])
    texts = table["text"].to_pylist()
    prefixes = [tokenizer(text, return_tensors="pt").input_ids[:, :PREFIX_TOKENS] for text in texts]
    return [model(ids, labels=ids).loss.item() for ids in prefixes]


def main(data: Path, run: Path) -> None:
    print_table(["Beside transformers", ""], agreement())
    intervals = ["checkpoint_steps", "keep_steps", "validation_steps"]
    tables = {
        "sources": {"zh": {"path": "corpus/zh_wiki.jsonl.zst", "kind": "wiki"}},
        "validation": {"max_documents": 16},
        "model": {"start": BASE},
        "phases": [PHASE],
        "monitoring": dict.fromkeys(intervals, PHASE["steps"]),
    }
    built = smokyquartz.build(smokyquartz.parse_recipe(tables, data), run, until="train")
    before, after = (held_out_losses(m, run) for m in (find_model(BASE), run / "models/base"))
    change = "{:+.3f} ({:+.3f} to {:+.3f})".format(*paired_interval(after, before))
    lower = sum(new < old for new, old in zip(after, before, strict=True))
    print_table(
        ["Nats per token before", "After", "Change (95% interval)", "Articles that fell"],
        [[f"{fmean(before):.3f}", f"{fmean(after):.3f}", change, f"{lower} of {len(after)}"]],
    )
    facts = built.stages["train"].facts["phases"]["base"]
    validations = [facts[when]["zh"] for when in ("validation_before", "validation")]
    print_table(
        ["The build's held-out tokens", "Loss before", "After"],
        [[f"{validations[0]['tokens']:,}", *(f"{scores['loss']:.3f}" for scores in validations)]],
    )


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
