"""Describe a `tokenizer.json` in GGUF's metadata, so that llama.cpp gives the same token ids.

llama.cpp does not read a tokenizer's split patterns. It has its own list of them, and a file names
one. Its converter picks that name by a hash of token ids, and so refuses any new or extended
vocabulary. Here the name is picked by the patterns themselves.
"""

from collections.abc import Collection, Iterator
from typing import NoReturn

import gguf
import orjson
from gguf import TokenType

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.store.facts import Json
from smokyquartz.tokens.tokenizer.engine import Tokenizer
from smokyquartz.tokens.tokenizer.pretokenize import SPLIT_PATTERN

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_LLAMA3 = SPLIT_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each sequence of split patterns, with and without BPE's `ignore_merges`.
_PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str] = {
    ((SPLIT_PATTERN,), False): "qwen2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_GPT2,), False): "gpt-2",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_TEKKEN,), True): "tekken",
}
_SPACE = "▁"  # SentencePiece writes a space as U+2581
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))


def add_tokenizer(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int, stop_ids: Collection[int]
) -> None:
    """Add the vocabulary, padded to `size` tokens, its special ids and any chat template.

    Raises if llama.cpp has no tokenizer that splits text in the same way.
    """
    if tokenizer.vocab_size > size:
        raise QuartzError(
            f"{tokenizer.file} has {tokenizer.vocab_size:,} tokens, and its model only {size:,}. "
            "Give a folder whose files belong together."
        )
    try:
        _add_vocabulary(writer, tokenizer, size)
    except (KeyError, TypeError) as error:  # the engines load some files that break the format
        _refuse(f"its tokenizer.json has a missing or malformed part ({error})")
    _add_special_ids(writer, tokenizer, stop_ids)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    definition = orjson.loads(tokenizer.file.read_text("utf-8-sig"))
    model = definition["model"]
    if model.get("type", "BPE") != "BPE":  # early releases of `tokenizers` wrote no type
        _refuse(f"it is a {model['type']} model, and not BPE")
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        _refuse("its tokens mark the parts of a word")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    tokens = [tokenizer.id_to_token(token_id) for token_id in range(tokenizer.vocab_size)]
    tokens += [""] * (size - len(tokens))
    types = _token_types(tokens, definition, tokenizer)
    if tokenizer.is_byte_level:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(definition))
        if not merges:
            _refuse("it has no merges")
        writer.add_token_merges([" ".join(merge) for merge in merges])
    else:
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(_adds_space_prefix(definition, bool(tokenizer.chat_template)))
        writer.add_token_scores(_merge_scores(tokens, merges))
    writer.add_token_list([token or f"[PAD{token_id}]" for token_id, token in enumerate(tokens)])
    writer.add_token_types(types)
    if TokenType.UNKNOWN in types:
        writer.add_unk_token_id(types.index(TokenType.UNKNOWN))


def _add_special_ids(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, stop_ids: Collection[int]
) -> None:
    # llama.cpp passes these two to the chat template, as `bos_token` and `eos_token`.
    adds_bos = bool(tokenizer.encode_prompt(""))
    named_bos = tokenizer.encode_with_special_tokens(
        tokenizer.special_tokens_map.get("bos_token", "")
    )
    writer.add_bos_token_id(
        named_bos[0] if len(named_bos) == 1 and not adds_bos else tokenizer.bos_id
    )
    writer.add_eos_token_id(tokenizer.eos_id)
    writer.add_add_bos_token(adds_bos)
    writer.add_add_eos_token(False)
    # GGUF has keys for two more stop tokens. llama.cpp knows the usual ones by their text too.
    others = [token_id for token_id in stop_ids if token_id != tokenizer.eos_id]
    keys = writer.add_eot_token_id, writer.add_eom_token_id
    for add, token_id in zip(keys, others, strict=False):
        add(token_id)


def _token_types(tokens: list[str], definition: Json, tokenizer: Tokenizer) -> list[TokenType]:
    """Classify each token. llama.cpp finds added tokens in a text before it splits the rest."""
    added = {token["content"] for token in tokenizer.added_tokens}
    unknown = None if tokenizer.is_byte_level else definition["model"].get("unk_token")

    def classify(token_id: int, token: str) -> TokenType:
        if not token:
            return TokenType.UNUSED
        if token == unknown:
            return TokenType.UNKNOWN
        if token_id in tokenizer.special_tokens:
            return TokenType.CONTROL
        if token in added:
            return TokenType.USER_DEFINED
        is_byte = not tokenizer.is_byte_level and token in _BYTE_TOKENS
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    return [classify(token_id, token) for token_id, token in enumerate(tokens)]


def _pre_tokenizer_name(definition: Json) -> str:
    """Find llama.cpp's name for the way in which a byte-level tokenizer splits text."""
    # llama.cpp skips Qwen's NFC, which changes only the rare text that is not yet in that form.
    if steps := [s["type"] for s in _steps(definition.get("normalizer")) if s["type"] != "NFC"]:
        _refuse(f"it normalises text with {steps[0]}")
    patterns = []
    for step in _steps(definition.get("pre_tokenizer")):
        match step:
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
                patterns.append(pattern)
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(_DIGIT)
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [_GPT2] * step.get("use_regex", True)
            case _:
                _refuse(f"llama.cpp lacks its kind of {step['type']} pre-tokenizer")
    key = tuple(patterns), bool(definition["model"].get("ignore_merges"))
    return _PRE_TOKENIZERS.get(key) or _refuse("its split pattern is not a known one")


def _adds_space_prefix(definition: Json, is_chat: bool) -> bool:
    """Check a SentencePiece-style tokenizer, and tell whether llama.cpp should prepend a space.

    llama.cpp does so at the start and after each special token, or nowhere. Metaspace's `first`
    does it only at the start. There, a chat model gets exact conversations, and others exact texts.
    """
    model = definition["model"]
    if not (model.get("byte_fallback") and model["vocab"].keys() >= _BYTE_TOKENS):
        _refuse("it is neither byte-level, nor has a token to fall back on for each byte")
    has_prefix = replaces_spaces = False
    for step in (*_steps(definition.get("normalizer")), *_steps(definition.get("pre_tokenizer"))):
        match step:
            case {"type": "Prepend", "prepend": text} if text == _SPACE:
                has_prefix = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": text} if text == _SPACE:
                replaces_spaces = True
            case {"type": "Metaspace", "replacement": text, "split": False} if text == _SPACE:
                scheme, replaces_spaces = step.get("prepend_scheme", "always"), True
                has_prefix = scheme == "always" or (scheme == "first" and not is_chat)
            case _:
                _refuse(f"llama.cpp lacks its kind of {step['type']} step")
    if not replaces_spaces:
        _refuse(f"it does not write a space as {_SPACE}")
    return has_prefix


def _merge_scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """Recover SentencePiece's scores, by which the token of the earliest merge is formed first."""
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _steps(component: Json | None) -> Iterator[Json]:
    """Flatten a normalizer or a pre-tokenizer, which may be a `Sequence` of others."""
    if component and component["type"] == "Sequence":
        for step in component.get("normalizers") or component.get("pretokenizers") or ():
            yield from _steps(step)
    elif component:
        yield component


def _refuse(reason: str) -> NoReturn:
    raise QuartzError(
        f"llama.cpp would give other token ids than this model's tokenizer: {reason}. GGUF export "
        "takes our tokenizer, and those of Qwen, Llama, Mistral, SmolLM and GPT-2. Use "
        "`--format model` for vLLM or transformers."
    )
