"""Whole builds that start from a Qwen or a Mistral, or make a new one."""

import json
import shutil

import pytest
from chat_support import messages
from family_support import END_OF_TEXT, TURN_END, edit_json, write_qwen_tokenizer, write_tiny
from rich.console import Console
from safetensors.torch import load, load_file, save_file
from support import edit, sample_texts, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

import smokyquartz
from smokyquartz import QuartzError
from smokyquartz.cli.views.build import build_view
from smokyquartz.tokens.tokenizer.engine import Tokenizer

REPLY = "<think>\nIt is brown.\n</think>\n\n烟晶是石头。"
DECOMPOSED = "The cafe\u0301 by the old bridge sells smoky quartz to every heron that passes."
RECIPE = """
[sources.en]
path = "en.jsonl"
kind = "verbatim"

[model]
start = "start"

[[phases]]
context = 64
batch_tokens = 256
steps = 2
"""
CHAT = """
[sources.talk]
path = "talk.jsonl"

[[phases]]
name = "chat"
context = 128
rope_yarn = 2
rope_original_context = 64
steps = 40
learning_rate = 0.02
mix = { talk = 1 }
"""


@pytest.fixture
def recipe(tmp_path):
    write_jsonl(tmp_path / "en.jsonl", [DECOMPOSED, *sample_texts("en")[:6]])
    (tmp_path / "recipe.toml").write_text(RECIPE)
    return tmp_path / "recipe.toml"


def build(recipe):
    smokyquartz.build(recipe, run := recipe.with_name("run"), progress=False)
    return run


def test_the_summary_shows_the_loss_before_and_after_within_80_columns(recipe):
    write_tiny(recipe.with_name("start"), "Qwen3-0.6B")
    recipe.write_text(RECIPE + "[validation]\nshare = 0.3")
    result = smokyquartz.build(recipe, recipe.with_name("run"), until="train", progress=False)
    base = result.stages["train"].facts["phases"]["base"]
    before, after = (base[key]["en"]["loss"] for key in ("validation_before", "validation"))
    console = Console(width=80, record=True)
    console.print(build_view(result))
    assert f"{before:.3f} → {after:.3f}" in (text := console.export_text())
    assert "epochs   held-out loss" in text


def test_attribution_says_that_it_cannot_see_what_the_starting_model_learnt(recipe):
    write_tiny(recipe.with_name("start"), "Qwen3-0.6B")
    result = smokyquartz.attribute(build(recipe), "The cafe", " by the", progress=False)
    assert "model.start had already learnt" in result.notes[0]


@pytest.mark.parametrize(
    ("trainable", "is_untrained", "warns"),
    [("lora", True, True), ("lora", False, False), ("lora+embeddings", True, False)],
)
def test_lora_warns_of_an_untrained_end_of_turn(recipe, capfd, trainable, is_untrained, warns):
    file = write_tiny(recipe.with_name("start"), "Qwen3-0.6B") / "model.safetensors"
    weights = load(file.read_bytes())
    if is_untrained:
        weights["model.embed_tokens.weight"][5] = weights["model.embed_tokens.weight"][TURN_END]
    save_file(weights, file)
    write_jsonl(recipe.with_name("en.jsonl"), [{"messages": messages("Stone?", "Quartz.")}])
    recipe.write_text(RECIPE.replace("verbatim", "chat") + f'trainable = "{trainable}"')
    smokyquartz.build(recipe, recipe.with_name("run"), until="train")
    assert ("<|im_end|> is untrained" in " ".join(capfd.readouterr().err.split())) == warns


def test_a_qwen_learns_to_reason_in_chat_and_stays_a_qwen(recipe):
    start = write_tiny(recipe.with_name("start"), "Qwen3-0.6B")
    edit_json(start / "generation_config.json", eos_token_id=[END_OF_TEXT, 701])
    talks = (messages(*[f"Stone {n}?", REPLY] * (1 + (n % 9 == 0))) for n in range(40))
    write_jsonl(recipe.with_name("talk.jsonl"), ({"messages": talk} for talk in talks))
    recipe.write_text(RECIPE + CHAT)
    run = build(recipe)

    before, base, chat = (
        AutoModelForCausalLM.from_pretrained(folder)
        for folder in (start, run / "models/base", run / "models/chat")
    )
    assert type(chat) is type(before)
    assert smokyquartz.plan(recipe).parameters == chat.num_parameters() == before.num_parameters()
    assert type(chat).__name__ in (run / "models/chat/README.md").read_text()
    assert base.generation_config.eos_token_id == [END_OF_TEXT, 701]
    assert chat.generation_config.eos_token_id == [TURN_END, END_OF_TEXT, 701]
    yarn = {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 64}
    assert chat.config.rope_parameters == yarn | {"rope_theta": 1e6}

    tokenizer = AutoTokenizer.from_pretrained(run / "models/chat")
    prompt = tokenizer.apply_chat_template(
        messages("Stone 3?"), add_generation_prompt=True, return_tensors="pt"
    )
    theirs = chat.generate(**prompt, max_new_tokens=40)[0, prompt.input_ids.shape[1] :]
    reply = smokyquartz.chat(run, "Stone 3?", temperature=0)
    assert (reply.text, [*reply.tokens, TURN_END]) == (REPLY, theirs.tolist())
    assert smokyquartz.trace(run, DECOMPOSED[13:]).spans


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3"])
def test_a_new_model_has_its_family_and_its_ids_in_transformers(recipe, family):
    tokenizer = "english = 50\nchinese = 0\ncode = 0"
    if family == "qwen2":
        tokenizer = f'path = "{write_qwen_tokenizer(recipe.with_name("qwen")).name}"'
    model = f'family = "{family}"\nlayers = 1\nhidden = 16\n[tokenizer]\n{tokenizer}'
    edit(recipe, 'start = "start"', model)
    folder = build(recipe) / "models/base"
    theirs, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert theirs.config.model_type == family
    assert not any(loading.values())
    ours = Tokenizer(folder / "tokenizer.json").encode(DECOMPOSED)
    assert AutoTokenizer.from_pretrained(folder)(DECOMPOSED).input_ids == ours
    biases = [w for name, w in load_file(folder / "model.safetensors").items() if "bias" in name]
    assert len(biases) == 3 * (family == "qwen2")
    assert all(bias.abs().max() < 0.1 for bias in biases)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("mistral"), "Mistral-7B-v0.1")


@pytest.mark.parametrize(
    ("settings", "model", "message"),
    [
        ({"model_type": "minicpm"}, None, "model_type = 'minicpm'"),
        ({"scale_emb": 12}, None, "unknown here: scale_emb"),
        ({"sliding_window": 32}, None, "sliding window of 32"),
        ({"model_type": "qwen2"}, None, "Cannot load the weights"),
        ({}, 'start = "start"\nfamily = "llama"', "model.family is llama, but start has mistral"),
        ({}, 'family = "qwen2"', "needs a Qwen tokenizer"),
    ],
)
def test_another_model_is_refused_before_the_data_stages(recipe, mistral, settings, model, message):
    edit_json(shutil.copytree(mistral, recipe.with_name("start")) / "config.json", **settings)
    edit(recipe, 'start = "start"', model or 'start = "start"')
    with pytest.raises(QuartzError, match=message) as refusal:
        build(recipe)
    assert "--until" not in str(refusal.value)
    assert not list(recipe.parent.glob("run/store/clean*"))


def test_a_template_that_refuses_conversations_is_named_as_the_cause(recipe, mistral):
    start = shutil.copytree(mistral, recipe.with_name("start"))
    (start / "chat_template.jinja").write_text("{{ raise_exception('Roles must alternate.') }}")
    recipe.with_name("en.jsonl").write_text(json.dumps({"messages": messages("Why?", "So.")}))
    with pytest.raises(QuartzError, match=r"^The conversations .* template fails: Roles must"):
        build(recipe)
