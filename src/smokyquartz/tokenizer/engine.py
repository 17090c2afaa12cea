"""Run any `tokenizer.json`: ours, or one from a folder or the Hub."""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import cast

import fastokens
import numpy as np
from numpy.typing import NDArray

from smokyquartz.errors import QuartzError
from smokyquartz.locate import locate
from smokyquartz.store.entries import Entry
from smokyquartz.store.files import Json, read_json

TOKENIZER_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
FILES = [TOKENIZER_FILE, CONFIG_FILE, TEMPLATE_FILE]  # few have the last
FOLDER = "tokenizer"  # in a run
END_OF_TEXT = "<|endoftext|>"
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")

# Byte-level vocabularies spell each byte as a letter: its own if that prints, or else a spare one.
_PRINTING = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_SPARE = iter(range(0x100, 0x200))
BYTE_LETTERS = "".join(chr(byte if byte in _PRINTING else next(_SPARE)) for byte in range(256))
_LETTER_BYTES = str.maketrans(BYTE_LETTERS, "".join(map(chr, range(256))))
_LETTERS = set(BYTE_LETTERS)


def tokenizer_file(entry: Entry) -> Path:
    return entry.folder / FOLDER / TOKENIZER_FILE


def find_tokenizer(name: str, folder: Path) -> Path:
    """The `tokenizer.json` of a file, a folder, a run or a Hub name."""
    path = locate(name, folder, FILES, lambda found: all((found / f).exists() for f in FILES[:2]))
    for file in (path, path / TOKENIZER_FILE, path / FOLDER / TOKENIZER_FILE):
        if file.is_file():
            return file
    raise QuartzError(f"{name} has no {TOKENIZER_FILE}. Give a tokenizer that has one.")


class Tokenizer:
    """Marker text such as `<|endoftext|>` inside a document is encoded as plain text."""

    def __init__(self, file: Path) -> None:
        self.file = file
        config_file, template_file = file.with_name(CONFIG_FILE), file.with_name(TEMPLATE_FILE)
        try:
            definition = file.read_text("utf-8-sig")
            self.is_byte_level = bool(re.search(r'"type":\s*"ByteLevel"', definition))
            self._engine = _load_engine(definition, self.is_byte_level)
            self.config: Json = read_json(config_file) if config_file.exists() else {}
            if template_file.exists():
                self.config["chat_template"] = template_file.read_text("utf-8-sig")
        except ValueError as error:
            raise QuartzError(
                f"Cannot use {file}: {error}. Give a whole {TOKENIZER_FILE}."
            ) from error
        # Some files ask for these, which would cut documents short.
        self._engine.no_truncation()
        self._engine.no_padding()
        self.size: int = self._engine.vocab_size

    @cached_property
    def named_markers(self) -> dict[str, str]:
        """Its `eos_token`, `bos_token` and so on."""
        return {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self.config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    @cached_property
    def end(self) -> int:
        """The id that ends each document."""
        named = self.named_markers.get("eos_token")
        for token in [named] if named else _USUAL_ENDS:
            if (number := self._engine.token_to_id(token)) is not None:
                return number
        raise QuartzError(
            f"{self.file} has no end-of-text token. Name its eos_token in {CONFIG_FILE}."
        )

    @cached_property
    def begin(self) -> int:
        """The id from which a document's first token is predicted."""
        return (self.encode_prompt("") or [self.end])[0]

    def encode(self, text: str) -> list[int]:
        return self._engine.encode(valid_text(text), split_special_tokens=True).ids

    def encode_prompt(self, text: str) -> list[int]:
        """With whatever the tokenizer puts in front, as transformers would give it to a model."""
        return self._engine.encode(
            valid_text(text), add_special_tokens=True, split_special_tokens=True
        ).ids

    def encode_with_markers(self, text: str) -> list[int]:
        """For a chat template's own text, whose markers are meant as such."""
        return self._engine.encode(text, split_special_tokens=False).ids

    def encode_many(self, texts: list[str]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """All ids end to end, and the offsets between texts."""
        ids, offsets = self._engine.encode_batch_flat(texts, split_special_tokens=True)
        return np.frombuffer(ids, np.int32), np.frombuffer(offsets, np.int64)

    def spelling(self, number: int) -> str:
        """A token as `tokenizer.json` writes it; empty for an id that it does not use."""
        return self._engine.id_to_token(number) or ""

    def token_bytes(self, number: int) -> bytes:
        """The text that a token stands for, which may be part of a character. Markers have none."""
        token = "" if number in self.markers else self.spelling(number)
        if self.is_byte_level and set(token) <= _LETTERS:
            return token.translate(_LETTER_BYTES).encode("latin-1")
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()

    @cached_property
    def token_sizes(self) -> NDArray[np.int64]:
        """Each id's bytes of text."""
        return np.array([len(self.token_bytes(number)) for number in range(self.size)])

    @cached_property
    def markers(self) -> dict[int, str]:
        return {t["id"]: t["content"] for t in self._engine.added_tokens() if t["special"]}


def _load_engine(definition: str, is_byte_level: bool) -> fastokens.Tokenizer:
    # fastokens loads some other tokenizers too, but then reads marker text as markers.
    with suppress(ValueError):
        if is_byte_level:
            return fastokens.Tokenizer.from_json_str(definition)
    from smokyquartz.tokenizer.general import GeneralEngine

    return cast(fastokens.Tokenizer, GeneralEngine(definition))


def valid_text(text: str) -> str:
    """Python hands on a command's undecodable bytes as lone surrogates."""
    if re.search("[\ud800-\udfff]", text):
        raise QuartzError("The text is not valid UTF-8. Set the terminal's encoding to UTF-8.")
    return text
