"""`run.json`: the version of a run's format, and what its stages and trainings were made from."""

from collections.abc import Iterator
from pathlib import Path

from smokyquartz.errors import QuartzError
from smokyquartz.store.files import Json, read_json, stay_inside
from smokyquartz.store.spec import Spec

FORMAT = 1  # docs/runs.md says when to raise it
RECORD = "run.json"


def is_run(folder: Path) -> bool:
    return (folder / RECORD).is_file() and (folder / "store").is_dir()


def read_record(folder: Path) -> Json:
    """That of a run with nothing in it, if the folder is not a run yet."""
    if not is_run(folder):
        return {"format": FORMAT, "stages": {}, "current": [], "published": {}, "trainings": []}
    try:
        record = read_json(folder / RECORD)
        if record["format"] > FORMAT:
            raise QuartzError(
                f"{folder} is a run of format {record['format']}, and this release reads "
                f"up to format {FORMAT}. Upgrade Smoky Quartz to open it."
            )
        stay_inside(*_names_in_paths(record))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        why = f"{error} is missing" if isinstance(error, KeyError) else error
        raise QuartzError(
            f"{folder / RECORD} is damaged ({why}). Delete it, move the public "
            "folders away and build again: what is finished in store/ is reused."
        ) from error
    return record


def _names_in_paths(record: Json) -> Iterator[str]:
    """All that a command joins to the run's folder, to read, replace or delete what is there."""
    yield from record["published"].keys()
    yield from (record["stages"][stage]["name"] for stage in record["current"])
    for own in (record, *record["trainings"]):
        yield from (Spec(**spec).name for spec in own["stages"].values())
    for training in record["trainings"]:
        yield from (plan["name"] for plan in training.get("plans", ()))
        for phase, key in training["phases"].items():
            yield from (phase, key, *training["keys"][phase].keys())
