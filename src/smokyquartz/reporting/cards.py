"""The files that describe a model in its folder."""

from pathlib import Path

from smokyquartz.reporting.data_card import data_card
from smokyquartz.reporting.model_card import DATA_CARD, model_card
from smokyquartz.reporting.outputs import Outputs, Trained
from smokyquartz.reporting.provenance import RAW_FILES, digest_lines, raw_digests


def write_cards(
    outputs: Outputs, phase: str, step: int, weights: dict[str, str], folder: Path
) -> None:
    """For the model after that step. `weights` has the SHA-256 of its files of weights, by name."""
    plans = outputs.plans[: [plan.name for plan in outputs.plans].index(phase) + 1]
    model = Trained(outputs, plans, step)
    texts = {
        "README.md": model_card(model, weights),
        DATA_CARD: data_card(model),
        RAW_FILES: digest_lines(raw_digests(outputs)),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8", "replace")
