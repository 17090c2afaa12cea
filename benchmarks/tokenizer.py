"""Compare tokenizer training with SentencePiece: CPU time, and held-out bytes per token.

python benchmarks/tokenizer.py DATA PEERS_PYTHON

Both learn from the same text, with every tenth document held out. SentencePiece runs BPE on one
thread, with digits split, whitespace kept, byte fallback and no line dropped. Ours is timed from
Arrow strings to the written file, with its kernels compiled.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
from measure import cpu_seconds, megabytes, print_table, read_records, run_peer

from smokyquartz.core.recipe.data import TokenizerConfig
from smokyquartz.tokens.tokenizer import vocabulary
from smokyquartz.tokens.tokenizer.engine import Tokenizer
from smokyquartz.tokens.tokenizer.vocabulary import compression_curve, write_tokenizer

GROUPS = {"English": "en_*", "Chinese": "zh_*", "code": "code.*", "LaTeX": "latex.*"}


def main(data: Path, peers: Path, folder: Path) -> None:
    train, held_out = {}, {}
    for group, pattern in GROUPS.items():
        files = sorted((data / "corpus").glob(pattern))
        texts = list(
            dict.fromkeys(record["text"] for file in files for record in read_records(file))
        )
        train[group], held_out[group] = [t for n, t in enumerate(texts) if n % 10], texts[::10]
    everything = [text for texts in train.values() for text in texts]
    (folder / "train.txt").write_text("\n".join(everything), "utf-8")
    (folder / "held_out.json").write_text(json.dumps(held_out))
    prose = pa.array(train["English"] + train["Chinese"] + train["LaTeX"], pa.large_string())
    code = pa.array(train["code"] + train["LaTeX"], pa.large_string())

    def train_tokenizer(**budgets: int) -> vocabulary.Vocabulary:
        trained = vocabulary.train_vocabulary(prose, code, TokenizerConfig(**budgets))
        write_tokenizer(trained, folder)
        return trained

    def row(label: str, tokens: dict[str, int] | None = None) -> list[str]:
        if tokens is None:
            ours = Tokenizer(folder / "tokenizer.json")
            tokens = {group: len(ours.encode_batch(held_out[group])[0]) for group in GROUPS}
        return [label, *(f"{megabytes(held_out[g]) * 1e6 / tokens[g]:.3f}" for g in GROUPS)]

    seconds = cpu_seconds(train_tokenizer, 2)
    trained, ours = train_tokenizer(), Tokenizer(folder / "tokenizer.json")
    peer = Path(__file__).with_name("tokens_peers.py")
    theirs = run_peer(peers, peer, "sentencepiece", folder, ours.vocab_size)
    print_table(
        ["text", "vocabulary", "ours, CPU-s", "SentencePiece, CPU-s", "ratio"],
        [
            [
                f"{megabytes(everything):.0f} MB",
                ours.vocab_size,
                f"{seconds:.1f}",
                f"{theirs['seconds']:.1f}",
                f"{theirs['seconds'] / seconds:.1f}x",
            ]
        ],
    )

    rows = [row("SentencePiece", theirs["tokens"]), row("ours")]
    curves = [
        dict(compression_curve(held_out[group], trained, ours)) for group in ("code", "LaTeX")
    ]
    train_bpe = vocabulary.train_bpe
    with patch.object(
        vocabulary,
        "train_bpe",
        lambda c, n, max_chars, max_punctuation: train_bpe(c, n, max_chars, 16),
    ):
        train_tokenizer()
        rows.append(row("ours, with no limit on punctuation"))
    with patch.multiple(vocabulary, MAX_TOKEN_CHARS=64, MAX_CHINESE_TOKEN_CHARS=64):
        train_tokenizer()
        rows.append(row("ours, with no limit on length"))
    print_table(["bytes per token", *GROUPS], rows)
    print_table(
        ["code tokens", "code", "LaTeX"], [[n, *(f"{c[n]:.3f}" for c in curves)] for n in curves[0]]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(scratch))
