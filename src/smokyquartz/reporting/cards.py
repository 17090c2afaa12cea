"""The files that describe a model in its folder."""

from pathlib import Path

from smokyquartz.locate import weight_files
from smokyquartz.reporting.data_card import data_card
from smokyquartz.reporting.model_card import DATA_CARD, model_card
from smokyquartz.reporting.outputs import Outputs, Trained, open_outputs
from smokyquartz.reporting.provenance import RAW_FILES, digest_lines, raw_digests
from smokyquartz.store.files import digest_file
from smokyquartz.store.run import Run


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


def add_cards(run: Run, phase: str, step: int, folder: Path) -> None:
    """Describe a checkpoint of the run that was exported to `folder`."""
    weights = {file.name: digest_file(file) for file in weight_files(folder)}
    write_cards(open_outputs(run), phase, step, weights, folder)
