import json
import shutil

import pytest
import torch
from chat_support import ANSWER, CHAT_RECIPE, messages, write_talk
from support import edit, metrics, quartz, rows
from transformers import AutoModelForCausalLM, AutoTokenizer

import smokyquartz
from smokyquartz import Batches, Chat, QuartzError, chat
from smokyquartz.data.readers.chat import parse_conversation


@pytest.fixture(scope="module")
def tuned(built_run, tmp_path_factory):
    """The finished run, with a chat source and phase added. That must not need `retrain`."""
    project = shutil.copytree(built_run.parent, tmp_path_factory.mktemp("chat") / "project")
    write_talk(project)
    (project / "recipe.toml").write_text(CHAT_RECIPE)
    smokyquartz.build(project / "recipe.toml", project / "run", progress=False)
    return project / "run"


def test_the_loss_is_on_the_replies_as_transformers_spells_them(tuned):
    tokenizer = AutoTokenizer.from_pretrained(tuned / "models/chat")
    texts = {row["id"]: row["text"] for row in rows(tuned / "corpus")}
    model = AutoModelForCausalLM.from_pretrained(tuned / "models/long")
    nats = count = 0
    for document in smokyquartz.batch(tuned, phase="chat", step=1).documents:
        assert document.text == texts[document.id]
        talk = [turn._asdict() for turn in parse_conversation(document.text)]
        spelt = tokenizer.apply_chat_template(talk, return_assistant_tokens_mask=True)
        ids, learnt = torch.tensor([spelt.input_ids]), torch.tensor([spelt.assistant_masks])
        nats += model(ids, labels=ids.where(learnt > 0, -100)).loss.item() * sum(
            spelt.assistant_masks
        )
        count += sum(spelt.assistant_masks)
    assert metrics(tuned, "chat")[0]["loss"] == pytest.approx(nats / count, abs=0.01)
    batch = Batches(tuned, "chat")[0]
    assert (batch["targets"].shape, (batch["targets"] != -100).sum()) == ((4, 128), count)


def test_it_answers_and_stops_as_it_does_in_transformers(tuned):
    streamed, talk = [], messages("What is stone 7?")
    reply = chat(tuned, talk, temperature=0, on_text=streamed.append)
    assert (reply.text, "".join(streamed), reply.stop) == (ANSWER, ANSWER, "end")
    assert reply.messages == messages("What is stone 7?", ANSWER)
    tokenizer = AutoTokenizer.from_pretrained(tuned / "models/chat")
    asked = tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(tuned / "models/chat")
    generated = model.generate(**asked, max_new_tokens=40)[0, asked.input_ids.shape[1] :]
    assert tokenizer.decode(generated) == ANSWER + "<|im_end|>"


def test_the_oldest_exchanges_go_when_the_context_is_full(tuned):
    opened, exchange = Chat(tuned, temperature=0, max_tokens=20), ["What is stone 7?", ANSWER]
    talk = messages(*exchange * 20, "And 8?", system="Be brief.")
    reply = opened.reply(talk)
    assert 0 < reply.forgotten < 40
    assert reply.messages[:-1] == talk
    kept = opened.reply([talk[0], *talk[1 + reply.forgotten :]])
    assert (kept.forgotten, kept.tokens) == (0, reply.tokens)
    for wrong, message in [
        ("7" * 300, "Shorten"),
        ([], "Give a string"),
        (["hi"], "Give a string"),
    ]:
        with pytest.raises(QuartzError, match=message):
            opened.reply(wrong)


def test_the_command_takes_a_message_from_each_line(tuned):
    lines = "What is stone 5?\n\nWhat is stone 5?\n"
    result = quartz("chat", tuned, "--temperature", 0, "--json", input=lines)
    assert json.loads(result.stdout)["messages"] == messages(*["What is stone 5?", ANSWER] * 2)


def test_a_base_model_has_no_template(tuned):
    with pytest.raises(QuartzError, match="no chat template"):
        chat(tuned / "models/long", "hello")


def test_conversations_that_do_not_fit_are_counted(tuned, tmp_path):
    recipe = shutil.copytree(tuned.parent, tmp_path / "project") / "recipe.toml"
    (sentence,) = smokyquartz.plan(recipe, tuned).left_out
    assert "'chat' leaves out 1 of the" in sentence
    edit(recipe, "context = 128", "context = 16")
    with pytest.raises(QuartzError, match="no conversation that fits"):
        smokyquartz.plan(recipe, tuned)
