"""Write the files that document a model: its model card, its data card and its raw digests.

The model card is the `README.md` that the Hugging Face Hub shows. No card has corpus text.
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from smokyquartz.core.amounts import format_count, format_percent
from smokyquartz.core.locate import weight_files
from smokyquartz.core.store.files import digest_file
from smokyquartz.core.store.run import Run
from smokyquartz.data.cleaning.language import UNKNOWN_LANGUAGE
from smokyquartz.model.config import FAMILIES
from smokyquartz.reporting.blocks import CodeListing, MarkdownBlock, markdown_document
from smokyquartz.reporting.data_sections import (
    account_blocks,
    edit_table,
    language_shares,
    rule_table,
    source_table,
)
from smokyquartz.reporting.evaluation_sections import benchmark_tables, leakage_tables
from smokyquartz.reporting.outputs import RunOutputs, open_outputs
from smokyquartz.reporting.page import (
    RAW_FILES,
    data_digests,
    digest_lines,
    raw_digests,
    recipe_listing,
)
from smokyquartz.reporting.public_recipe import public_path
from smokyquartz.reporting.removals import removed_by_rule
from smokyquartz.reporting.tables import Table
from smokyquartz.reporting.thresholds import describe_threshold
from smokyquartz.reporting.training_sections import (
    exclusion_notes,
    held_out_table,
    padding_note,
    phase_table,
)
from smokyquartz.tokens.phases import PhasePlan

DATA_CARD_FILE = "DATA_CARD.md"
_MIN_LANGUAGE_SHARE = 0.01  # of a language that the card names
_USAGE_EXAMPLE = """from transformers import pipeline

generator = pipeline("text-generation", model="path/to/this/folder")
print(generator({prompt}, max_new_tokens=64)[0]["generated_text"])
"""

_MAX_LISTED_FILES = 50


@dataclass(frozen=True)
class _TrainedModel:
    """The model after `step` of the last of these phases."""

    outputs: RunOutputs
    plans: list[PhasePlan]
    step: int

    @cached_property
    def tokens(self) -> Counter[str]:
        """The tokens that it was trained on over all phases, by source."""
        schedule = self.outputs.train_plan.schedule
        tokens = Counter(schedule.tokens(self.plans[-1].name, self.step))
        return sum((Counter(schedule.tokens(plan.name)) for plan in self.plans[:-1]), tokens)


def write_cards(
    outputs: RunOutputs, phase: str, step: int, weights: dict[str, str], folder: Path
) -> None:
    """Write the cards of the model after this step. `weights` has the weight files' SHA-256."""
    model = _TrainedModel(outputs, outputs.plans_through(phase), step)
    texts = {
        "README.md": _model_card(model, weights),
        DATA_CARD_FILE: _data_card(model),
        RAW_FILES: digest_lines(raw_digests(outputs)),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8", "replace")


def add_cards(run: Run, phase: str, step: int, folder: Path) -> None:
    """Write the cards of a checkpoint that was exported from the run to `folder`."""
    files = sorted(folder.glob("*.gguf")) or weight_files(folder)
    weights = {file.name: digest_file(file) for file in files}
    write_cards(open_outputs(run), phase, step, weights, folder)


def _model_card(model: _TrainedModel, weights: dict[str, str]) -> str:
    """Describe the architecture, training and scores. `weights` has the weight files' digests."""
    outputs, plan = model.outputs, model.plans[-1]
    config = outputs.train_plan.model_config(plan)
    start = outputs.recipe.get("model", {}).get("start", "scratch")
    prompt = '[{"role": "user", "content": "你好"}]' if plan.chat else '"Once upon a time"'
    gguf_file = next((name for name in weights if name.endswith(".gguf")), None)
    is_tuned = any(phase.chat for phase in model.plans)
    sizes = {
        "Layers": config.layers,
        "Hidden size": config.hidden,
        "Heads": config.heads,
        "Key-value heads": config.kv_heads,
        "Intermediate size": config.intermediate,
        "Vocabulary": config.vocabulary,
        "Trained context": plan.context,
    }
    sections: dict[str, list[MarkdownBlock]] = {
        "": [
            f"A {config.family.title()} model of {format_count(config.parameters)} parameters, "
            f"trained with Smoky Quartz on {format_count(model.tokens.total())} tokens, "
            f"from {start}. "
            f"These are its weights after step {model.step:,} of {plan.steps:,} of the phase "
            f"'{plan.name}'. {DATA_CARD_FILE} gives the sources, their licences and the recipe.",
            CodeListing("It runs in llama.cpp:", "sh", f"llama-server --model {gguf_file}\n")
            if gguf_file
            else CodeListing(
                f"It loads as a plain {FAMILIES[config.family].architecture}:",
                "python",
                _USAGE_EXAMPLE.format(prompt=prompt),
            ),
        ],
        "Training": [
            Table(
                [],
                [*sizes],
                [[f"{n:,}" for n in sizes.values()]],
                caption="The model's architecture.",
            ),
            phase_table(model.plans),
            *exclusion_notes(model.plans),
        ],
        "Scores": [*_score_tables(outputs, plan.name)] if model.step == plan.steps else [],
        "Limits": [
            "The model can repeat its training text, with that text's errors and biases. "
            + ("" if is_tuned else "This training did not tune it to follow instructions. ")
            + "The licences of its sources may limit what it can be used for."
        ],
        "Digests": [CodeListing("SHA-256 of the weights.", "text", digest_lines(weights))],
    }
    # The Hub reads the front matter as YAML, of which JSON is a subset.
    front_matter = (
        f"library_name: {'gguf' if gguf_file else 'transformers'}\npipeline_tag: text-generation\n"
        f"language: {_language_codes(model)}"
    )
    return f"---\n{front_matter}\n---\n\n{markdown_document(f'Model card: {plan.name}', sections)}"


def _score_tables(outputs: RunOutputs, phase: str) -> Iterator[Table]:
    if (facts := outputs.trained_phases.get(phase)) and facts["validation"]:
        yield held_out_table({phase: facts})
    if results := outputs.task_scores.get(phase):
        yield from benchmark_tables({phase: results})
        yield from leakage_tables(outputs, [phase])


def _language_codes(model: _TrainedModel) -> str:
    """List the main languages of the training tokens, as a JSON array."""
    tokens = Counter[str]()
    for name, count in model.tokens.items():
        source = model.outputs.dedup_sources[name]
        for code, counts in source["languages"].items():
            tokens[code] += count * counts["bytes"] // max(source["bytes"], 1)
    min_tokens = _MIN_LANGUAGE_SHARE * tokens.total()
    return json.dumps(
        [code for code, n in tokens.most_common() if n >= min_tokens and code != UNKNOWN_LANGUAGE]
    )


def _data_card(model: _TrainedModel) -> str:
    """Describe the sources, licences, rules, token counts, digests and recipe."""
    outputs = model.outputs
    raw, start = raw_digests(outputs), outputs.recipe.get("model", {}).get("start")
    listing = digest_lines(dict(islice(raw.items(), _MAX_LISTED_FILES)))
    subject = (
        f"The first {_MAX_LISTED_FILES} of {len(raw):,}" if len(raw) > _MAX_LISTED_FILES else "The"
    )
    sections: dict[str, list[MarkdownBlock]] = {
        "": [
            f"The corpus by language: {language_shares(outputs)}. Licences are as the recipe "
            "states them. This card holds no text of the corpus."
            + (f" It does not cover the data that {start} was trained on." if start else "")
        ],
        "Sources": [source_table(outputs), _token_table(model), *exclusion_notes(model.plans)],
        "Cleaning": [*_cleaning_section(outputs)],
        "Digests": [
            CodeListing("SHA-256 digests.", "text", digest_lines(data_digests(outputs))),
            CodeListing(
                f"{subject} files that were read, from {RAW_FILES}. Personal data in a name is "
                "masked. A remote file has a digest of its version.",
                "text",
                listing,
            ),
        ],
        "Recipe": [recipe_listing(outputs)],
    }
    return markdown_document(f"Data card: {model.plans[-1].name}", sections)


def _token_table(model: _TrainedModel) -> Table:
    total, rows = model.tokens.total(), []
    for name, source in model.outputs.encoded_sources.items():
        trained, available = model.tokens[name], source["tokens"]
        cells = (
            f"{available:,}",
            f"{trained:,}",
            format_percent(trained / total),
            f"{trained / (available or 1):.2f}",
        )
        rows.append([name, *cells])
    return Table(
        ["Source"],
        ["Tokens", "Trained on", "Share", "Epochs"],
        rows,
        caption=f"The {format_count(total)} tokens that this model was trained on, "
        "over all its phases." + padding_note(model.plans),
    )


def _cleaning_section(outputs: RunOutputs) -> Iterator[MarkdownBlock]:
    yield from account_blocks(outputs)
    sources_by_rules: dict[str, list[str]] = {}
    for source in outputs.rules:
        sources_by_rules.setdefault(_describe_rules(outputs, source), []).append(source)
    rows = [[", ".join(sources), description] for description, sources in sources_by_rules.items()]
    yield Table(
        ["Sources", "Rules"], [], rows, caption="The rules in force, and what each removes."
    )
    yield " ".join(_masking_sentences(outputs))
    yield " ".join(_dedup_sentences(outputs))
    tables = rule_table(outputs, removed_by_rule(outputs)), edit_table(outputs)
    yield from (table for table in tables if table.rows)


def _describe_rules(outputs: RunOutputs, source: str) -> str:
    rules = [f"{r.name} ({r.signal} {describe_threshold(r)})" for r in outputs.rules[source]]
    if not ("rules" in outputs.clean_sources[source] or outputs.has_removed_text or rules):
        rules = ["as the recipe sets them"]
    rules += [f"the function {public_path(name)}" for name in outputs.functions(source)]
    return "; ".join(rules) or "none"


def _masking_sentences(outputs: RunOutputs) -> Iterator[str]:
    """Say in which sources personal data was masked."""
    sources = outputs.clean_sources

    def is_masked(name: str) -> bool:
        settings = outputs.cleaning_settings(name)
        # The releases that stored no `rules` took an earlier run's documents as they were.
        as_is = "verbatim" in sources[name]["kinds"] and "rules" not in sources[name]
        return settings.get("mask", True) and settings.get("kind") != "verbatim" and not as_is

    masked = [*filter(is_masked, sources)]
    if not masked:
        yield "Personal data was not masked in this run."
        return
    unmasked = ", ".join(name for name in sources if name not in masked)
    yield (
        "Personal data in known formats, such as email addresses and keys, was masked"
        f"{unmasked and f', except in {unmasked}'}."
    )
    if any("code" in sources[name]["kinds"] for name in masked):
        yield "In code, only secrets and email addresses were."


def _dedup_sentences(outputs: RunOutputs) -> Iterator[str]:
    """Say which copies and benchmark items were removed, from the settings that dedup ran with."""
    settings = outputs.stages["dedup"].cache_key.settings
    dedup, protected = settings["dedup"], [*settings.get("sources", {})]
    removed = {rule for source in outputs.dedup_sources.values() for rule in source["removed"]}
    if not dedup["enabled"] or outputs.dedup_sources.keys() <= {*protected}:
        yield "Copies were not removed."
    else:
        near = (
            f"from a Jaccard similarity of {dedup['similarity']}"
            if dedup["verify"]
            else f"that share an LSH bucket, set for a similarity of {dedup['similarity']}"
        )
        yield f"Exact copies were removed, and the near copies that MinHash found {near}."
        if removed & {"same_url", "earlier_same_url"}:
            yield "So were pages whose URL another source has."
        if outputs.recipe.get("dedup", {}).get("against"):
            yield "Documents were also compared with those of earlier runs."
        if protected:
            yield f"No copy was removed from {', '.join(protected)}."
    if tasks := outputs.recipe.get("decontaminate"):
        names = tasks if isinstance(tasks, str) else ", ".join(tasks)
        yield f"Documents in which an item of {names} was found were removed."
    else:
        yield "No benchmark's items were removed."
