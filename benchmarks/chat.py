"""Compare chat encoding with `apply_chat_template` on real conversations, and measure packing.

python benchmarks/chat.py CONVERSATIONS RUN

transformers runs batched, with `PreTrainedTokenizerFast`, the class that our exports name. For
SmolLM2 as it is published, `AutoTokenizer` leaves out the split of digits, and gives other ids.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from measure import cpu_seconds, print_table
from transformers import PreTrainedTokenizerFast

import smokyquartz
from smokyquartz.data.readers.chat import Turn, parse_conversation
from smokyquartz.tokens.streams import fits_context, pack_conversations
from smokyquartz.tokens.tokenizer.chat_template import ChatTemplate
from smokyquartz.tokens.tokenizer.engine import Tokenizer, find_tokenizer

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def compare_with_transformers(file: Path, dialogues: list[list[Turn]]) -> list[str]:
    # The generic class runs tokenizer.json as it is written, and is the one that exports name.
    ours = ChatTemplate(Tokenizer(file))
    theirs = PreTrainedTokenizerFast.from_pretrained(file.parent)
    messages = [[turn._asdict() for turn in dialogue] for dialogue in dialogues]
    has_mask = "endgeneration" in ours.text
    options = {"chat_template": ours.text, "return_assistant_tokens_mask": has_mask}
    expected = theirs.apply_chat_template(messages, **options)
    encoded = [*map(ours.encode_with_loss_mask, dialogues)]
    same_ids = sum(
        ids == other for (ids, _), other in zip(encoded, expected.input_ids, strict=True)
    )
    masks = zip(encoded, expected.get("assistant_masks", []), strict=has_mask)
    same_masks = sum(mask.tolist() == other for (_, mask), other in masks)
    our_seconds = cpu_seconds(
        lambda: [*map(ChatTemplate(Tokenizer(file)).encode_with_loss_mask, dialogues)]
    )
    their_seconds = cpu_seconds(lambda: theirs.apply_chat_template(messages, **options))
    return [
        f"{same_ids:,}",
        f"{same_masks:,}" if has_mask else "it gives none",
        f"{their_seconds / our_seconds:.1f}",
    ]


def main(conversations: Path, run: Path) -> None:
    tables = {"sources": {"talk": {"path": str(conversations)}}}
    smokyquartz.build(smokyquartz.parse_recipe(tables, Path.cwd()), run, until="encode")
    dialogues = [*map(parse_conversation, pq.read_table(run / "corpus")["text"].to_pylist())]
    files = {"ChatML": find_tokenizer(str(run), run), INSTRUCT: find_tokenizer(INSTRUCT, run)}
    print_table(
        [f"Of {len(dialogues):,}", "The same ids", "The same loss mask", "Speed-up"],
        [[name, *compare_with_transformers(file, dialogues)] for name, file in files.items()],
    )

    template, rows = ChatTemplate(Tokenizer(files["ChatML"])), []
    lengths = np.array([len(template.encode_with_loss_mask(dialogue)[0]) for dialogue in dialogues])
    for context in (512, 2048):
        sizes = lengths[fits_context(lengths, context)] - 1
        capacity = (pack_conversations(sizes, context).max() + 1) * context
        rows.append([context, len(lengths) - len(sizes), f"{sizes.sum() / capacity:.1%}"])
    print_table(["Context", "Left out", "Packing efficiency"], rows)
    million = np.resize(sizes, 10**6)
    seconds = cpu_seconds(lambda: pack_conversations(million, context))
    print(f"A million are packed in {seconds:.2f} s.")


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
