"""fastText on a JSON file of `train`, `good` and lists of texts to score. Runs with the peers.

python quality_peer.py FILE LANGUAGE
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

import fasttext
import jieba

SETTINGS = {
    "dclm": {"wordNgrams": 2},  # otherwise fastText's defaults, as for DCLM's classifier
    # The defaults stop long before they have fitted a few thousand texts.
    "tuned": {"wordNgrams": 2, "epoch": 25, "lr": 1.0, "dim": 16},
}


def words(text, language):
    return " ".join(jieba.cut(text) if language == "zh" else [text]).replace("\n", " ")


def score(model, texts, language):
    labels, chances = model.predict([words(text, language) for text in texts])
    return [
        float(chance[0] if label[0] == "__label__1" else 1 - chance[0])
        for label, chance in zip(labels, chances, strict=True)
    ]


if __name__ == "__main__":
    file, language = sys.argv[1:]
    given = json.loads(Path(file).read_bytes())
    lines = [
        f"__label__{int(good)} {words(text, language)}\n"
        for text, good in zip(given["train"], given["good"], strict=True)
    ]
    random.Random(1).shuffle(lines)
    results = {}
    for name, settings in SETTINGS.items():
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as train:
            train.writelines(lines)
            train.flush()
            model = fasttext.train_supervised(train.name, thread=1, verbose=0, **settings)
        started = time.process_time()
        held_out = score(model, given["held_out"], language)
        seconds = time.process_time() - started
        labelled = score(model, given["labelled"], language)
        results[name] = {"held_out": held_out, "labelled": labelled, "seconds": seconds}
    print(json.dumps(results))
