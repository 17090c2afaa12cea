"""Which bytes of a document each of its stored tokens stands for."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smokyquartz.text.kernel import Bytes, Offsets, kernel
from smokyquartz.tokenizer.engine import Tokenizer

_BLOCK = 1024  # tokens


class Placing:
    """Worked out from the sizes of the tokens, so that nothing is encoded again."""

    def __init__(
        self, tokens: NDArray[Any], text: Bytes, sizes: Offsets, tokenizer: Callable[[], Tokenizer]
    ) -> None:
        self._tokens, self._sizes, self._end = tokens, sizes, len(text)
        self._starts = self._block_starts()
        added = int(self._starts[-1]) - len(text)
        if added == 1 and tokenizer().token_bytes(int(tokens[0])).startswith(b" "):
            self._starts -= 1  # as Llama 2's tokenizer does, it put a space in front
        elif added:
            self._tokens = np.arange(len(tokens), dtype=np.int32)
            self._sizes = _sizes_by_encoding(text, tokenizer())
            self._starts = self._block_starts()

    def _block_starts(self) -> Offsets:
        starts = np.zeros(len(self._tokens) // _BLOCK + 2, np.int64)
        _add_up(self._tokens, self._sizes, starts)
        return starts

    def _token_starts(self, block: int) -> Offsets:
        sizes = self._sizes[self._tokens[block * _BLOCK : (block + 1) * _BLOCK]]
        return np.cumsum(np.append(self._starts[block], sizes))

    def byte_of(self, token: int) -> int:
        """Where it starts."""
        return min(max(int(self._token_starts(token // _BLOCK)[token % _BLOCK]), 0), self._end)

    def token_of(self, byte: int) -> int:
        block = int(np.searchsorted(self._starts, byte, "right")) - 1
        return block * _BLOCK + int(np.searchsorted(self._token_starts(block), byte, "right")) - 1


@kernel
def _add_up(tokens: NDArray[Any], sizes: Offsets, starts: Offsets) -> None:
    for block in range(len(starts) - 1):
        total = starts[block]
        for token in tokens[block * _BLOCK : (block + 1) * _BLOCK]:
            total += sizes[np.uint32(token)]
        starts[block + 1] = total


def _sizes_by_encoding(text: Bytes, tokenizer: Tokenizer) -> Offsets:
    """The slow way, for a document that the tokenizer normalised or could not spell."""
    import tokenizers

    aligner = tokenizers.Tokenizer.from_str(tokenizer.file.read_text("utf-8-sig"))
    aligner.no_truncation()
    aligner.no_padding()
    aligner.encode_special_tokens = True
    offsets = aligner.encode(str(text.data, "utf-8"), add_special_tokens=False).offsets
    characters = np.append(np.flatnonzero(text & 0xC0 != 0x80), len(text))
    starts = np.maximum.accumulate(characters[[0, *(start for start, _ in offsets[1:])]])
    return np.diff(starts, append=[len(text), len(text)])  # the terminator has no text
