"""BIG-Bench Hard, from its repository: the examples, and the worked ones that are its shots."""

import re
from pathlib import Path

import orjson

from smokyquartz.tasks.items import Content, Item, missing_subjects

THINK = "Let's think step by step."
_SUBJECTS = 27


def read_bbh(paths: list[Path]) -> Content:
    prompts = {path.stem: path for path in paths if path.suffix == ".txt"}
    splits: dict[str, list[Item]] = {"test": [], "dev": []}
    titles = {}
    for path in (path for path in paths if path.suffix == ".json"):
        subject, examples = path.stem, orjson.loads(path.read_text("utf-8-sig"))["examples"]
        if subject not in prompts:
            raise ValueError(f"cot-prompts/{subject}.txt is missing")
        _canary, prompt = prompts[subject].read_text("utf-8-sig").split("-----\n", 1)
        titles[subject], *worked = prompt.rstrip().split("\n\nQ: ")
        splits["dev"] += [_shot(subject, index, text) for index, text in enumerate(worked)]
        targets = {example["target"] for example in examples}
        splits["test"] += [
            Item(subject, index, e["input"], (e["target"],), chance=_chance(e["input"], targets))
            for index, e in enumerate(examples)
        ]
    return Content(splits, titles, missing_subjects(splits["test"], _SUBJECTS))


def final_answer(reasoning: str) -> str | None:
    """What follows "the answer is", less its full stop."""
    found = re.findall(r"the answer is (.*)", reasoning)
    return found[0].strip().removesuffix(".") if found else None


def _shot(subject: str, index: int, text: str) -> Item:
    question, reasoning = text.split(f"\nA: {THINK}", 1)
    if (answer := final_answer(reasoning)) is None:
        raise ValueError(f"a worked example of {subject} has no answer")
    return Item(subject, index, question, (answer,), reasoning=reasoning)


def _chance(question: str, targets: set[str]) -> float:
    if listed := re.findall(r"^\([A-Z]\) ", question, re.MULTILINE):
        return 1 / len(listed)
    return 0.5 if len(targets) == 2 else 0
