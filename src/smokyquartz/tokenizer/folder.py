"""A tokenizer's files, in the form that `tokenizers` and `AutoTokenizer` load."""

from pathlib import Path

import orjson

from smokyquartz.store.files import Json, write_json
from smokyquartz.tokenizer.engine import BYTE_LETTERS, CONFIG_FILE, END_OF_TEXT, TOKENIZER_FILE
from smokyquartz.tokenizer.pieces import SPLIT_PATTERN
from smokyquartz.tokenizer.vocabulary import Vocabulary

# Ids 0 to 2. The chat markers are there from the start, so that chat tuning adds no embedding.
TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
MARKERS = (END_OF_TEXT, TURN_START, TURN_END)
FIRST_MERGED_ID = len(MARKERS) + 256


def write_tokenizer(vocabulary: Vocabulary, folder: Path) -> None:
    def spell(token: bytes) -> str:
        return token.decode("latin-1").translate(BYTE_LETTERS)

    merges = [(spell(left), spell(right)) for left, right in vocabulary.merges.values()]
    tokens = [*MARKERS, *BYTE_LETTERS, *map("".join, merges)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    split = {"type": "Split", "pattern": {"Regex": SPLIT_PATTERN}, "behavior": "Isolated"}
    unchanged = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": marker, **unchanged, "special": True}
            for number, marker in enumerate(MARKERS)
        ],
        "normalizer": None,  # any text comes back exactly
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [split | {"invert": False}, byte_level | {"use_regex": False}],
        },
        "post_processor": None,
        "decoder": byte_level | {"use_regex": False},
        "model": {
            "type": "BPE",
            "vocab": {token: number for number, token in enumerate(tokens)},
            "merges": merges,
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / TOKENIZER_FILE).write_bytes(orjson.dumps(definition))
    write_config({"eos_token": END_OF_TEXT, "pad_token": END_OF_TEXT}, folder)


def write_config(config: Json, folder: Path) -> None:
    """With the generic class: a model's own class may add steps, such as NFC, that change ids."""
    generic = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    inputs = {"model_input_names": ["input_ids", "attention_mask"]}
    write_json(folder / CONFIG_FILE, config | generic | inputs)
