"""`tokenizers` behind fastokens' methods, for what only it runs: Metaspace, Unigram, WordPiece."""

from itertools import chain
from typing import Any

import numpy as np
import tokenizers


class GeneralEngine:
    def __init__(self, definition: str) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self.token_to_id, self.id_to_token = (
            self._tokenizer.token_to_id,
            self._tokenizer.id_to_token,
        )
        self.no_padding, self.no_truncation = (
            self._tokenizer.no_padding,
            self._tokenizer.no_truncation,
        )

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
        ids = np.fromiter(chain.from_iterable(each.ids for each in encodings), np.uint32)
        return ids.tobytes(), np.cumsum([0, *map(len, encodings)], dtype=np.int64).tobytes()
