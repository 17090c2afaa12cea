import shutil

import pytest
import torch
from support import sample_texts
from transformers import AutoModelForCausalLM, AutoTokenizer

from smokyquartz import QuartzError, build, generate, trace
from smokyquartz.model.attention import document_attention
from smokyquartz.model.weights import load_config, load_llama
from smokyquartz.tokens.tokenizer.engine import Tokenizer

PROMPT = "烟晶是 smoky quartz.\ndef read(self):"


@pytest.mark.parametrize("phase", ["base", "long"])
def test_transformers_loads_the_result_with_the_same_ids_logits_and_text(built_run, phase):
    folder = built_run / "models" / phase
    theirs, ids = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt"),
    )
    assert type(theirs).__name__ == "LlamaForCausalLM"
    tokens = ids.input_ids[0]
    assert tokens.tolist() == Tokenizer(folder / "tokenizer.json").encode(PROMPT)

    ours = load_llama(folder, load_config(folder), torch.device("cpu"))
    states = ours(tokens, torch.arange(len(tokens)), document_attention([len(tokens)]))
    assert (states @ ours.output_weight.T - theirs(**ids).logits[0]).abs().max() < 1e-4
    greedy = theirs.generate(**ids, max_new_tokens=12, do_sample=False)[0, len(tokens) :]
    assert generate(folder, PROMPT, max_tokens=12, temperature=0).tokens == greedy.tolist()


def test_a_run_generates_with_its_last_phase_and_follows_the_seed(built_run):
    streamed = []
    result = generate(built_run, "", seed=3, on_text=streamed.append)
    assert result == generate(built_run / "models/long", "", seed=3) != generate(built_run, "")
    assert "".join(streamed) == result.text != ""


def test_generation_stays_inside_the_context(built_run):
    result = generate(built_run / "models/base", "1" * 60, temperature=0)
    assert (len(result.tokens), result.stop) == (4, "context")
    with pytest.raises(QuartzError, match="64 tokens"):
        generate(built_run / "models/base", "1" * 64)


def test_a_missing_model_is_named(project):
    build(project / "recipe.toml", project / "early", until="dedup", progress=False)
    for name, message in [("early", "no finished model"), ("raw", "config.json"), ("x", "exist")]:
        with pytest.raises(QuartzError, match=message):
            generate(project / name, "hello")


def test_the_text_can_be_traced_in_its_run(built_run, tmp_path):
    prompt = sample_texts("zh")[0][:30]
    result = generate(built_run / "models/long", prompt, max_tokens=5, trace=True)
    options = {"model": "long", "documents": 20, "nested": True, "progress": False}
    assert result.trace == trace(built_run, prompt + result.text, **options)
    assert result.trace.spans
    whole = generate(built_run, "我们的" + prompt, max_tokens=30, all_matches=True).trace
    assert len(whole.spans) > 10
    assert not whole.spans_left_out + sum(span.documents_left_out for span in whole.spans)
    with pytest.raises(QuartzError, match="Give a run"):
        generate(shutil.copytree(built_run / "models/long", tmp_path / "alone"), "a", trace=True)


def test_no_padding_id_and_no_half_character_comes_out(built_run, tmp_path):
    folder = shutil.copytree(built_run / "models/long", tmp_path / "padded")
    theirs = AutoModelForCausalLM.from_pretrained(folder)
    size = theirs.config.vocab_size
    theirs.resize_token_embeddings(2 * size, mean_resizing=False)
    theirs.save_pretrained(folder)
    streamed = []
    options = {"temperature": 100, "top_p": 1, "max_tokens": 200, "on_text": streamed.append}
    result = generate(folder, "a", **options)
    assert len(result.tokens) > 50
    assert max(result.tokens) < size
    said = b"".join(map(Tokenizer(folder / "tokenizer.json").token_bytes, result.tokens))
    assert "".join(streamed) == said.decode(errors="ignore") != said.decode(errors="replace")


@pytest.mark.parametrize(
    ("file", "advice"), [("model.gguf", "llama.cpp"), ("adapter_config.json", "merged into")]
)
def test_another_form_of_a_model_is_named(tmp_path, file, advice):
    (tmp_path / file).touch()
    with pytest.raises(QuartzError, match=advice):
        generate(tmp_path, "Quartz")


def test_messages_are_pointed_to_chat(built_run):
    with pytest.raises(QuartzError, match="use `chat`"):
        generate(built_run, [{"role": "user", "content": "Quartz?"}])
