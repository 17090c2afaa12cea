import json

import pytest
import tokenizers
from family_support import write_qwen_tokenizer
from tokenizers import models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from smokyquartz import QuartzError
from smokyquartz.tokens.tokenizer.engine import Tokenizer
from smokyquartz.tokens.tokenizer.vocabulary import Vocabulary, write_tokenizer


@pytest.mark.parametrize("metaspace", [False, True])
def test_both_forms_of_a_sentencepiece_tokenizer_work_and_never_truncate(tmp_path, metaspace):
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    numbered = {token: number for number, token in enumerate(tokens)}
    theirs = tokenizers.Tokenizer(models.BPE(numbered, [("▁", "a")], byte_fallback=True))
    theirs.add_special_tokens(["<s>", "</s>"])
    if metaspace:
        theirs.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        theirs.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    theirs.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    theirs.enable_truncation(3)
    theirs.save(str(tmp_path / "tokenizer.json"))

    ours = Tokenizer(tmp_path / "tokenizer.json")
    ids = ours.encode("a a中</s>")
    assert b"".join(map(ours.token_bytes, ids)).decode() == " a a中</s>"
    assert (ours.bos_id, ours.eos_id, ours.vocab_size) == (0, 1, len(tokens))
    assert ours.encode_prompt("a") == [0, numbered["▁a"]]
    flat, offsets = ours.encode_batch(["a a中</s>", "a"])
    assert (flat.tolist(), offsets.tolist()) == ([*ids, numbered["▁a"]], [0, 9, 10])


def altered(folder, change, name="tokenizer.json"):
    """Write a tokenizer, change one of its files, and load it."""
    write_tokenizer(Vocabulary({b"ab": (b"a", b"b")}), folder)
    change(content := json.loads((folder / name).read_bytes()))
    (folder / name).write_text(json.dumps(content))
    return Tokenizer(folder / "tokenizer.json")


def test_the_size_covers_ids_that_come_after_unused_ones(tmp_path):
    tokenizer = altered(tmp_path, lambda file: file["model"]["vocab"].update(ab=70_000))
    assert (tokenizer.encode("ab"), tokenizer.vocab_size) == ([70_000], 70_001)
    assert tokenizer.token_sizes[70_000] == 2


def test_bpe_dropout_is_switched_off(tmp_path):
    tokenizer = altered(tmp_path, lambda file: file["model"].update(dropout=0.5))
    assert tokenizer.encode("ab" * 50) == [259] * 50


def test_covering_all_bytes_takes_a_token_for_each(tmp_path):
    assert altered(tmp_path, lambda _: None).covers_all_bytes
    assert not altered(tmp_path, lambda file: file["model"]["vocab"].pop("z")).covers_all_bytes
    assert not altered(tmp_path, lambda file: file.update(pre_tokenizer=None)).covers_all_bytes


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tokenizer.json", lambda file: file.clear()),
        ("tokenizer.json", lambda file: file["model"]["vocab"].update(z=2**31)),
        ("tokenizer.json", lambda file: file["model"].update(continuing_subword_prefix="中")),
        (
            "tokenizer.json",
            lambda f: f.update(pre_tokenizer=None) or f["model"].update(unk_token="??"),
        ),
        ("tokenizer_config.json", lambda file: file.update(eos_token={})),
        ("tokenizer_config.json", lambda file: file.update(chat_template=[1])),
        ("tokenizer_config.json", lambda file: file.update(chat_template=5)),
        ("tokenizer_config.json", lambda file: file.update(bos_token={"content": None})),
    ],
)
def test_a_faulty_file_is_named(tmp_path, name, change):
    with pytest.raises(QuartzError, match=f"Cannot use .*{name}"):
        altered(tmp_path, change, name).encode("ab 中")


def added_token(token_id):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": token_id, "content": "<new>", "special": True, **flags}


def leave_a_gap(file):
    file["model"]["vocab"]["ab"] = len(file["model"]["vocab"])
    file["added_tokens"].append(added_token(1000))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda f: (vocab := f["model"]["vocab"]).update(z=vocab["y"]),
            "'y' and 'z' have the same",
        ),
        (lambda f: f["added_tokens"].append(added_token(f["model"]["vocab"]["y"])), "the same id"),
        (lambda f: f["added_tokens"][0].update(id=2**22), "the limit is 4,194,304"),
        (leave_a_gap, "gaps, so '<new>' would get that of 'ab'"),
        (lambda f: f["model"]["merges"].append(["ab", "cd"]), "merge of 'ab' and 'cd'"),
        (lambda f: f["model"]["merges"].append(["c", "d"]), "merge of 'c' and 'd'"),
    ],
)
def test_a_vocabulary_that_would_lose_text_is_refused(tmp_path, change, message):
    with pytest.raises(QuartzError, match=message):
        altered(tmp_path, change)


@pytest.mark.parametrize("special", [False, True])
def test_qwens_nfc_and_the_tokens_that_only_its_config_has_give_transformers_ids(tmp_path, special):
    config_file = write_qwen_tokenizer(tmp_path) / "tokenizer_config.json"
    config = json.loads(config_file.read_text())
    config["added_tokens_decoder"]["704"]["special"] = special
    config["added_tokens_decoder"]["900"] = {"content": "<|tool|>", "special": True}
    config_file.write_text(json.dumps(config))
    ours, theirs = Tokenizer(tmp_path / "tokenizer.json"), AutoTokenizer.from_pretrained(tmp_path)
    text = "<think>Cafe\u0301 \uf900\u212b\u1100\u1161</think>烟晶<|tool|><|im_end|>"
    assert ours.encode_with_special_tokens(text) == theirs(text).input_ids
    assert ours.encode_batch([text])[0].tolist() == ours.encode(text)
    assert ours.vocab_size == len(theirs) == 706
    assert (ours.token_bytes(704), ours.token_bytes(705)) == (b"</think>", b"")
