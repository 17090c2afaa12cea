"""The files beside a model's weights, which tell other programs how to run it."""

import shutil
from dataclasses import replace
from pathlib import Path

from smokyquartz.model.shape import save_config
from smokyquartz.tokenizer.chat import ChatTemplate
from smokyquartz.tokenizer.engine import Tokenizer, tokenizer_file
from smokyquartz.tokenizer.folder import write_config
from smokyquartz.tokens.phases import PhasePlan
from smokyquartz.training.course import Course


def describe_model(course: Course, plan: PhasePlan, folder: Path) -> None:
    """Write the tokenizer, any chat template and the configs into `folder`, made if missing."""
    tokenizer = Tokenizer(tokenizer_file(course.tokenizer))
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(tokenizer.file, folder / tokenizer.file.name)
    config, ends = tokenizer.config.copy(), [tokenizer.end]
    config.pop("chat_template", None)  # a borrowed tokenizer's says nothing of this model
    if plan.chat or (course.training.model.start and tokenizer.chat_template):
        template = ChatTemplate(tokenizer)
        config["chat_template"] = template.text
        ends = list(dict.fromkeys([template.end, *ends]))
    write_config(config, folder)
    shape = replace(course.shape(plan), context=plan.usable_context)
    save_config(shape, tokenizer.begin, ends if ends[1:] else ends[0], folder)
