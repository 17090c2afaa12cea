"""For each task with written answers: how much is written, where it stops, and how it is marked."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from smokyquartz.evaluation import metrics
from smokyquartz.recipe.evaluate import Protocol
from smokyquartz.tasks.bbh import final_answer
from smokyquartz.tasks.items import Item

Metric = Callable[[str, str], float]


@dataclass(frozen=True)
class Writing:
    tokens: int
    metric: Metric | None  # None looks for the answer among the item's classes
    parse: Callable[[str], str | None] = str.strip  # the output's answer; none if empty
    stop: str | None = None  # a pattern
    prompt: str = ""  # of a task with no shots, around its {context} and {question}
    chats: bool = False  # whether a chat model gets it as a user's turn

    def mark(self, prediction: str, item: Item) -> float:
        if self.metric is None:
            return max(metrics.class_match(prediction, a, item.classes) for a in item.answers)
        return max(self.metric(prediction, answer) for answer in item.answers)


def _first_code(lines: list[str]) -> str | None:
    return next((line for line in lines if not re.search("`|#|//", line)), None)


def _lm_eval_answer(reasoning: str) -> str | None:
    """It drops the line's last character, whether or not that is a full stop."""
    found = re.search("the answer is (.*).", reasoning)
    return found[1].strip() if found else None


_FIRST_LINE = r"(?<=\S)[^\S\n]*\n"
_CODE = "Please complete the code given below. \n{context}{question}Next line of code:"
_CODING = Writing(
    64,
    metrics.edit_similarity,
    lambda text: _first_code(text.lstrip("\n").split("\n")),
    prompt=f"{_CODE}\n",
)
_BRIEFLY = (  # "asconcisely" is in LongBench's prompt
    "asconcisely as you can, using a single phrase if possible. Do not provide any explanation.\n\n"
)

_OFFICIAL = {
    "bbh": Writing(256, metrics.same_text, stop=r"(?<=\S)\s*?\n\n"),
    "bbh:cot": Writing(1024, metrics.same_text, final_answer, stop="\n\nQ:"),
    "own": Writing(64, metrics.same_answer, stop=_FIRST_LINE),
    "needle": Writing(  # a chat model says the whole sentence, which may be 24 bytes and 7 digits
        48, lambda text, number: float(number in text), prompt="{context}\n\n{question}", chats=True
    ),
    "narrativeqa": Writing(
        128,
        metrics.english_f1,
        prompt="You are given a story, which can be either a novel or a movie script, and a "
        f"question. Answer the question {_BRIEFLY}Story: {{context}}\n\nNow, answer the question "
        f"based on the story {_BRIEFLY}Question: {{question}}\n\nAnswer:",
        chats=True,
    ),
    "multifieldqa_zh": Writing(
        64,
        metrics.chinese_f1,
        prompt="阅读以下文字并用中文简短回答：\n\n{context}\n\n现在请基于上面的文章回答下面的问题，"
        "只告诉我答案，不要输出任何其他字词。\n\n问题：{question}\n回答：",
        chats=True,
    ),
    "dureader": Writing(
        128,
        metrics.chinese_rouge,
        prompt="请基于给定的文章回答下述问题。\n\n文章：{context}\n\n"
        "请基于上述文章回答下面的问题。\n\n问题：{question}\n回答：",
        chats=True,
    ),
    "vcsum": Writing(
        512,
        metrics.chinese_rouge,
        prompt="下面有一段会议记录，请你阅读后，写一段总结，总结会议的内容。\n"
        "会议记录：\n{context}\n\n会议总结：",
        chats=True,
    ),
    "lsht": Writing(
        64,
        None,
        stop=r"(?<=[^\n])\n",
        prompt="请判断给定新闻的类别，下面是一些例子。\n\n{context}\n{question}",
    ),
    "lcc": _CODING,
    "repobench-p": _CODING,
}
_LM_EVAL_CODING = replace(
    _CODING,
    parse=lambda text: _first_code([line for line in text.split("\n") if line.strip()]),
    prompt=_CODE,
)
_LM_EVAL = _OFFICIAL | {
    # It strips nothing, so an answer that starts with a space is wrong.
    "bbh": Writing(256, metrics.same_text, str, stop="</s>|Q|\n\n"),
    "bbh:cot": Writing(1024, metrics.same_text, _lm_eval_answer, stop="</s>|Q|\n\n"),
    "lsht": replace(_OFFICIAL["lsht"], stop="\n"),
    "lcc": _LM_EVAL_CODING,
    "repobench-p": _LM_EVAL_CODING,
}


def writing_of(kind: str, name: str, subject: str, protocol: Protocol) -> Writing:
    key = {"longbench": subject, "own": kind}.get(kind, name)
    return (_OFFICIAL if protocol == "official" else _LM_EVAL)[key]
