"""Load and run any `tokenizer.json`, from a run, a folder or the Hub.

Byte-level BPE runs on fastokens, and every other kind on Hugging Face's `tokenizers`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, cast

import fastokens
import numpy as np
import orjson
from numpy.typing import NDArray

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.locate import find_model, parse_run_phase, resolve_path_or_hub
from smokyquartz.core.store.artifacts import Artifact
from smokyquartz.core.store.facts import Json
from smokyquartz.core.store.files import read_json

TOKENIZER_FILE, TOKENIZER_CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"  # few tokenizers have one
TOKENIZER_FILES = [TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, CHAT_TEMPLATE_FILE]
TOKENIZER_FOLDER = "tokenizer"  # in a run
END_OF_TEXT = "<|endoftext|>"
THINK_START, THINK_END = "<think>", "</think>"  # around a reply's reasoning
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MAX_VOCAB_SIZE = 2**22
_SURROGATE = re.compile("[\ud800-\udfff]")
_COMMON_EOS_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")

# GPT-2's byte-level alphabet writes each byte as a character: its Latin-1 character if that is
# printable, and otherwise a spare one.
_PRINTABLE_BYTES = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_SPARE_CODE_POINTS = iter(range(0x100, 0x200))
BYTE_ALPHABET = "".join(
    chr(byte if byte in _PRINTABLE_BYTES else next(_SPARE_CODE_POINTS)) for byte in range(256)
)
_ALPHABET_TO_BYTES = str.maketrans(BYTE_ALPHABET, "".join(map(chr, range(256))))
_ALPHABET_SET = set(BYTE_ALPHABET)


class Tokenizer:
    """Encodes text by a `tokenizer.json`, with the config and the chat template beside it.

    A special token that is written in a document, such as `<|endoftext|>`, is encoded as text.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        with _explain_engine_errors(file.with_name(TOKENIZER_CONFIG_FILE)):
            self.config = _read_config(file)
            self.special_tokens_map: dict[str, str] = {  # `eos_token`, `bos_token` and so on
                name: token["content"] if isinstance(token, dict) else token
                for name, token in self.config.items()
                if name.endswith("_token") and isinstance(token, str | dict)
            }
            template = self.config.get("chat_template")
            if isinstance(template, list):
                template = {entry["name"]: entry["template"] for entry in template}.get("default")
            self.chat_template: str | None = template or None
            for name, text in (self.special_tokens_map | {"chat_template": template or ""}).items():
                if not isinstance(text, str) or _SURROGATE.search(text):
                    raise ValueError(f"its {name} is not text")
            configured = _configured_tokens(self.config)
        with _explain_engine_errors(file):
            text = file.read_text("utf-8-sig")
            definition = orjson.loads(text)
            preprocessing = [definition.get("normalizer"), definition.get("pre_tokenizer")]
            self._preprocessing = orjson.dumps(preprocessing)
            self.is_byte_level = b'"type":"ByteLevel"' in self._preprocessing
            # The entries of `added_tokens`, with those that only the config has.
            self.added_tokens = _merge_added_tokens(definition, configured)
            has_dropout = definition["model"].pop("dropout", None)  # it makes encoding random
            if has_dropout or self.added_tokens != (definition.get("added_tokens") or []):
                definition["added_tokens"] = self.added_tokens
                text = orjson.dumps(definition).decode()
            _check_vocabulary(definition)
            self._engine = _load_engine(text, self.is_byte_level)
            # Some files ask for truncation or padding, which would change the documents.
            self._engine.no_truncation()
            self._engine.no_padding()
            self.vocab_size, self.special_tokens = self._read_ids(definition)

    @cached_property
    def eos_id(self) -> int:
        """The id that ends each document."""
        eos_token = self.special_tokens_map.get("eos_token")
        for token in [eos_token] if eos_token else _COMMON_EOS_TOKENS:
            if (token_id := self._engine.token_to_id(token)) is not None:
                return token_id
        raise QuartzError(
            f"{self.file} has no end-of-text token. Name its eos_token in {TOKENIZER_CONFIG_FILE}."
        )

    @cached_property
    def bos_id(self) -> int:
        """The id from which a document's first token is predicted: BOS if one is added, or EOS."""
        if (token_id := (self.encode_prompt("") or [self.eos_id])[0]) >= self.vocab_size:
            raise QuartzError(
                f"{self.file} begins each text with an id that is not in its vocabulary. "
                "Give another tokenizer."
            )
        return token_id

    @cached_property
    def covers_all_bytes(self) -> bool:
        """Whether there is a token for each byte that UTF-8 uses, so that no text is unknown."""
        utf8_bytes = BYTE_ALPHABET[:0xC0] + BYTE_ALPHABET[0xC2:0xF5]
        return self.is_byte_level and None not in map(self._engine.token_to_id, utf8_bytes)

    @property
    def is_like_qwen(self) -> bool:
        """Whether text goes through NFC and Qwen's split pattern, as in `Qwen2Tokenizer`."""
        from smokyquartz.tokens.tokenizer.pretokenize import SPLIT_PATTERN  # which loads Numba

        steps = (b'"type":"NFC"', orjson.dumps(SPLIT_PATTERN))
        return self.is_byte_level and all(step in self._preprocessing for step in steps)

    @cached_property
    def token_sizes(self) -> NDArray[np.int64]:
        """The length in bytes of each id's text."""
        return np.array([len(self.token_bytes(token_id)) for token_id in range(self.vocab_size)])

    def encode(self, text: str) -> list[int]:
        """Encode plain text, with no special token added or recognised."""
        return self._encode(require_utf8(text), split_special_tokens=True)

    def encode_prompt(self, text: str) -> list[int]:
        """Encode text with the special tokens that the tokenizer adds, as transformers does."""
        return self._encode(require_utf8(text), add_special_tokens=True, split_special_tokens=True)

    def encode_with_special_tokens(self, text: str) -> list[int]:
        """Encode a chat template's own text, whose special tokens become their ids."""
        return self._encode(text, split_special_tokens=False)

    def encode_batch(self, texts: list[str]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """Encode plain texts into one flat array of ids, and the offsets between the texts."""
        with _explain_engine_errors(self.file):
            ids, offsets = self._engine.encode_batch_flat(texts, split_special_tokens=True)
        return np.frombuffer(ids, np.int32), np.frombuffer(offsets, np.int64)

    def id_to_token(self, token_id: int) -> str:
        """Return a token as `tokenizer.json` writes it, or "" for an unused id."""
        return self._engine.id_to_token(token_id) or ""

    def token_bytes(self, token_id: int) -> bytes:
        """Decode one token to bytes, which may be part of a character. Special tokens give none."""
        token = "" if token_id in self.special_tokens else self.id_to_token(token_id)
        if self.is_byte_level and set(token) <= _ALPHABET_SET:
            return token.translate(_ALPHABET_TO_BYTES).encode("latin-1")
        if re.fullmatch("<0x[0-9A-F]{2}>", token):  # SentencePiece's byte fallback
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()

    def _encode(self, text: str, **options: bool) -> list[int]:
        with _explain_engine_errors(self.file):
            return self._engine.encode(text, **options).ids

    def _read_ids(self, definition: Json) -> tuple[int, dict[int, str]]:
        """Return the vocabulary size, and the special tokens by id.

        The size is one more than the highest id, since some files leave ids unused. The tags
        of reasoning are never special, since templates and readers look for them in a reply's text.
        """
        vocab, added = definition["model"]["vocab"], definition.get("added_tokens") or []
        ids = vocab.values() if isinstance(vocab, dict) else [len(vocab) - 1]
        with_ids = [(self._engine.token_to_id(token["content"]), token) for token in added]
        by_id = {token_id: token for token_id, token in with_ids if token_id is not None}
        size = max([*ids, *by_id]) + 1
        special = {i: t["content"] for i, t in by_id.items() if t.get("special")}
        return size, {i: t for i, t in special.items() if t not in ("", THINK_START, THINK_END)}


def tokenizer_file(artifact: Artifact) -> Path:
    """Return the `tokenizer.json` of the tokenizer stage's artifact."""
    return artifact.folder / TOKENIZER_FOLDER / TOKENIZER_FILE


def find_tokenizer(name: str, folder: Path) -> Path:
    """Find the `tokenizer.json` of a file, a folder, a run, `RUN@PHASE` or a Hub name.

    Paths are relative to `folder`.
    """
    path = resolve_path_or_hub(
        str(find_model(name, folder)) if parse_run_phase(name, folder) else name,
        folder,
        TOKENIZER_FILES,
        lambda cached: all((cached / file).exists() for file in TOKENIZER_FILES[:2]),
    )
    for file in (path, path / TOKENIZER_FILE, path / TOKENIZER_FOLDER / TOKENIZER_FILE):
        if file.is_file():
            return file
    raise QuartzError(f"{name} has no {TOKENIZER_FILE}. Give a tokenizer that has one.")


def require_utf8(text: str) -> str:
    """Refuse text with lone surrogates, which Python makes of undecodable command-line bytes."""
    if _SURROGATE.search(text):
        raise QuartzError("The text is not valid UTF-8. Set the terminal's encoding to UTF-8.")
    return text


class _FallbackEngine:
    """Gives `tokenizers` the interface of fastokens, to run Metaspace, Unigram and WordPiece."""

    def __init__(self, definition: str) -> None:
        import tokenizers  # byte-level tokenizers should not wait for this import

        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self.token_to_id = self._tokenizer.token_to_id
        self.id_to_token = self._tokenizer.id_to_token
        self.no_padding = self._tokenizer.no_padding
        self.no_truncation = self._tokenizer.no_truncation

    def encode(
        self, text: str, add_special_tokens: bool = False, *, split_special_tokens: bool
    ) -> Any:
        self._tokenizer.encode_special_tokens = split_special_tokens
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def encode_batch_flat(
        self, texts: list[str], *, split_special_tokens: bool
    ) -> tuple[bytes, bytes]:
        self._tokenizer.encode_special_tokens = split_special_tokens
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.uint32)
        return ids.tobytes(), np.cumsum([0, *map(len, encodings)], dtype=np.int64).tobytes()


def _configured_tokens(config: Json) -> list[Json]:
    """Read `added_tokens_decoder` in the order of its ids, with `AddedToken`'s defaults."""
    by_id = {int(key): token for key, token in (config.get("added_tokens_decoder") or {}).items()}
    return [
        {"content": token["content"]}
        | {flag: bool(token.get(flag)) for flag in _ADDED_TOKEN_FLAGS}
        | {"normalized": bool(token.get("normalized", not token.get("special")))}
        for _, token in sorted(by_id.items())
        if token["content"]
    ]


def _merge_added_tokens(definition: Json, configured: list[Json]) -> list[Json]:
    """Add the config's tokens as transformers does: a new one always gets the next id."""
    vocab = _token_ids(definition)
    added = {token["content"]: token for token in definition.get("added_tokens") or []}
    ids = vocab | {content: token["id"] for content, token in added.items()} if configured else {}
    next_id = max(ids.values(), default=-1) + 1
    for token in configured:
        token_id = ids.setdefault(token["content"], next_id)
        added[token["content"]] = {"id": token_id, **token}
        next_id += token_id == next_id
    return list(added.values())


def _token_ids(definition: Json) -> dict[str, int]:
    """Return the vocabulary. Unigram lists (token, score) pairs in the order of their ids."""
    vocab = definition["model"]["vocab"]
    return vocab if isinstance(vocab, dict) else {token: n for n, (token, _) in enumerate(vocab)}


def _check_vocabulary(definition: Json) -> None:
    """Raise a ValueError if ids would not decode to the text that they were encoded from.

    Ids may be left unused, as published tokenizers do before their added tokens.
    """
    model, vocab = definition["model"], _token_ids(definition)
    added = [(token["content"], token["id"]) for token in definition.get("added_tokens") or []]
    by_id: dict[int, str] = {}
    for token, token_id in chain(vocab.items(), added):
        if by_id.setdefault(token_id, token) != token:
            raise ValueError(f"{by_id[token_id]!r} and {token!r} have the same id, {token_id}")
    # This comes before an engine loads the file, since that allocates a table up to the highest id.
    if (highest := max(by_id)) >= _MAX_VOCAB_SIZE:
        raise ValueError(f"it has the id {highest:,}, and the limit is {_MAX_VOCAB_SIZE:,}")
    # `tokenizers` numbers new added tokens from the count of tokens, whatever ids the file gives.
    for token_id, token in enumerate((t for t, _ in added if t not in vocab), len(vocab)):
        if by_id.get(token_id) in vocab:
            raise ValueError(
                f"its ids have gaps, so {token!r} would get that of {by_id[token_id]!r}"
            )
    prefix = model.get("continuing_subword_prefix") or ""
    for merge in model.get("merges") or ():
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        if not (left in vocab and right in vocab and left + right.removeprefix(prefix) in vocab):
            raise ValueError(f"the merge of {left!r} and {right!r} uses a token that it lacks")


def _load_engine(definition: str, is_byte_level: bool) -> fastokens.Tokenizer:
    # fastokens loads some other kinds too, but then does not encode special tokens as plain text.
    with suppress(ValueError):
        if is_byte_level:
            return fastokens.Tokenizer.from_json_str(definition)
    return cast(fastokens.Tokenizer, _FallbackEngine(definition))


def _read_config(file: Path) -> Json:
    """Read the config beside a `tokenizer.json`. A template file overrides its `chat_template`."""
    config_file = file.with_name(TOKENIZER_CONFIG_FILE)
    template_file = file.with_name(CHAT_TEMPLATE_FILE)
    config = read_json(config_file) if config_file.exists() else {}
    if template_file.exists():
        config["chat_template"] = template_file.read_text("utf-8-sig")
    return config


@contextmanager
def _explain_engine_errors(file: Path) -> Iterator[None]:
    """Turn any failure into a QuartzError that names `file`.

    The engines refuse a faulty file in many ways, and some only when a text meets the fault.
    """
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # a Rust panic does not derive from Exception
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise QuartzError(
            f"Cannot use {file}: {cause}. Give a complete, valid {file.name}."
        ) from error
