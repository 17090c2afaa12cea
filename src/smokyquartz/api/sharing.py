"""Copy a run without its private text, and erase records from a run."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from smokyquartz.core.corpus import write_dataset_config
from smokyquartz.core.errors import QuartzError, writing_to
from smokyquartz.core.locate import user_path
from smokyquartz.core.progress import show_progress
from smokyquartz.core.store.artifacts import Store
from smokyquartz.core.store.erasures import (
    ErasureRecord,
    check_erasures_finished,
    read_erasures,
    write_erasures,
)
from smokyquartz.core.store.files import atomic_write, list_files, write_json
from smokyquartz.core.store.permissions import explaining_private_files
from smokyquartz.core.store.record import RECORD_FILE
from smokyquartz.core.store.run import Run
from smokyquartz.core.workers import Executor
from smokyquartz.data.cleaning.pii import mask_text
from smokyquartz.data.readers.remote import is_url
from smokyquartz.lineage.copy import RunCopier, count_unmasked, personal_names, select_artifacts
from smokyquartz.lineage.erase import Eraser, apply_rewrite, finish_rewrites
from smokyquartz.lineage.erase_search import ErasureTargets, exposed_models, find_targets
from smokyquartz.lineage.gc import without_replays
from smokyquartz.lineage.proofs import PROOFS
from smokyquartz.lineage.results import ExposedModel
from smokyquartz.lineage.transfer import RemoteCopy
from smokyquartz.pipeline import PUBLIC_FOLDERS
from smokyquartz.reporting.outputs import open_outputs
from smokyquartz.reporting.stage import publish_report, report_stage
from smokyquartz.tokens.tokenizer.engine import require_utf8
from smokyquartz.training.artifacts import find_finished_models, has_trained_steps
from smokyquartz.training.recovery import restore_models

_EXCERPT_CHARACTERS = 80


@dataclass(frozen=True)
class RunCopy:
    """A finished copy, and what it lacks."""

    run: Path | str  # a folder, or a URL without its credentials
    stages: list[str]
    bytes: int
    left_out: list[str]
    unmasked: dict[str, int]  # by source: the documents of `corpus/` that hold personal data


def copy(
    run: str | PathLike[str],
    dest: str | PathLike[str],
    *,
    checkpoints: bool = False,
    unmasked: bool = False,
    audit: bool = False,
    progress: bool = True,
) -> RunCopy:
    """Make the new folder `dest` a run that trains, traces and verifies, with no private text.

    A corpus that holds personal data, because a source is not masked, is copied only with
    `unmasked`. `audit` copies all removed and unmasked text, and `checkpoints` the checkpoints.
    `dest` may be an fsspec URL, and `run` the URL of such a copy, which is downloaded as it is.
    """
    if is_url(str(run)):
        if checkpoints or unmasked or audit or is_url(str(dest)):
            raise QuartzError(
                "A copy at a URL is downloaded as it is. Give a folder, and no option."
            )
        with show_progress(progress), writing_to(folder := _new_folder(dest)):
            RemoteCopy(str(run)).download(folder.absolute())
        return RunCopy(folder, Run(folder).record["current"], _stored_bytes(folder), [], {})
    (source := Run(user_path(run))).check_exists()
    check_erasures_finished(source.store)
    write = partial(_write_copy, source, checkpoints, unmasked, audit, progress)
    if not is_url(str(dest)):
        return write(_new_folder(dest))
    (remote := RemoteCopy(str(dest))).check_writable()
    with TemporaryDirectory() as scratch, show_progress(progress):
        result = write(folder := Path(scratch, remote.name.rpartition("/")[2].strip(".") or "run"))
        remote.upload(folder)
    return replace(result, run=remote.name)


def _new_folder(path: str | PathLike[str]) -> Path:
    dest = user_path(path)
    if dest.is_symlink() or (dest.exists() and (not dest.is_dir() or any(dest.iterdir()))):
        raise QuartzError(f"{dest} exists, and a copy overwrites nothing. Give a new folder.")
    return dest


def _stored_bytes(folder: Path) -> int:
    sizes = {(s := (folder / name).stat()).st_ino: s.st_size for name in list_files(folder)}
    return sum(sizes.values())


def _write_copy(
    source: Run, checkpoints: bool, unmasked: bool, audit: bool, progress: bool, dest: Path
) -> RunCopy:
    if dest.resolve().is_relative_to(source.folder.resolve()):
        raise QuartzError(f"{dest} is inside the run. Give a folder outside it.")
    with show_progress(progress), explaining_private_files():
        erasures, artifacts = read_erasures(source.store), select_artifacts(source, checkpoints)
        if (personal := count_unmasked(source)) and not (unmasked or audit):
            counts = ", ".join(f"{count:,} in '{name}'" for name, count in personal.items())
            raise QuartzError(
                f"The corpus has documents with unmasked personal data: {counts}. Masking them in "
                "the copy would change its tokens. Build with mask = true for those sources, or "
                "add --unmasked to copy them as they are."
            )
        if (names := personal_names(source)) and not (unmasked or audit):
            raise QuartzError(
                f"The recipe's name '{names[0]}' holds personal data, and the batches depend on "
                "it. Rename it and build again, or add --unmasked to copy it as it is."
            )
        with writing_to(dest), atomic_write(dest.absolute()) as staging:
            copier = RunCopier(source, Store(staging / "store"), audit)
            copier.write(artifacts)
            write_json(staging / RECORD_FILE, copier.record())
            with (copied := Run(staging)).locked():
                _publish(copied, "report" in source.record["current"], dest.resolve().name)
                copied.record_stages(map(copied.artifact, copied.record["current"]))
            if read_erasures(source.store) != erasures:
                raise QuartzError(
                    f"Records of {source.display_path} were erased during the copy. Copy it again."
                )
    left_out = _left_out(source, checkpoints, audit)
    return RunCopy(dest, copied.record["current"], _stored_bytes(dest), left_out, personal)


@dataclass(frozen=True)
class ErasedRecord:
    """A record that is erased."""

    id: str
    named: bool  # false for a duplicate of a named record, or the same text in an earlier build
    excerpt: str | None  # masked, and given only in a listing


@dataclass(frozen=True)
class Erasure:
    """What `erase` has removed or would remove, and what it cannot."""

    erased: bool  # false for a listing
    records: list[ErasedRecord]
    files: list[str]  # paths in the run that are rewritten or deleted
    models: list[ExposedModel]  # they were trained on one of the records, and are kept
    users_files: list[str]  # files in the run that no build wrote, and that still hold the text
    remaining: list[str]  # what else may hold something of the text


def erase(
    run: str | PathLike[str],
    records: str | Sequence[str],
    *,
    yes: bool = False,
    workers: int | None = None,
    progress: bool = True,
) -> Erasure:
    """List the records with these ids, URLs or file:row, and their duplicates. `yes` erases them.

    Their text and tokens leave every stored file, and later builds keep them out. The models that
    were trained on them are named and kept.
    """
    given = [records] if isinstance(records, str) else records
    if not (names := [require_utf8(name).strip() for name in given]):
        raise QuartzError("Name at least one record, by its id, its URL or FILE:ROW.")
    target = Run(user_path(run))
    target.check_exists()
    store = target.store
    with show_progress(progress), explaining_private_files(), ExitStack() as stack:
        if yes:
            stack.enter_context(target.locked())
            stack.enter_context(target.side_store())
            finish_rewrites(store)
            restore_models(target)
        else:
            check_erasures_finished(store)
        # A damaged stage must show now: no build can repair it while the erasure is unfinished.
        for stage in dict.fromkeys(["clean", *target.record["current"]]):
            if stage != "report":
                target.artifact(stage)
        scratch = Path(stack.enter_context(TemporaryDirectory()))
        with Executor(workers, scratch) as executor:
            targets = find_targets(target, names, executor)
        models, last_steps = exposed_models(target, targets)
        erasures = read_erasures(store)
        finished = [erasure for erasure in erasures if erasure["finished"]]
        eraser = Eraser(target, targets, len(finished))
        rewrites, edited = eraser.rewrites(), eraser.erase_edited(apply=False)
        is_needed = bool(rewrites or edited or finished != erasures)
        deletions = eraser.deletions() if is_needed else []
        if yes and is_needed:
            entry = ErasureRecord(
                date=f"{datetime.now(UTC):%Y-%m-%d}",
                digests=sorted(targets.digests),
                records={address: targets.ids(address) for address in targets.records},
                steps=last_steps,
                finished=False,
            )
            write_erasures(store, [*finished, entry])
            # These go first: once the records are blank, a second attempt could not find them.
            for address in deletions:
                store.delete(address)
            eraser.erase_edited(apply=True)
            for rewrite in rewrites:
                apply_rewrite(store, rewrite)
            _publish(target, "report" in target.record["current"])
            edited = sorted({*edited, *eraser.erase_edited(apply=True)})
            write_erasures(store, [*finished, entry | {"finished": True}])
        files = [f"store/{r.artifact.address}/{name}" for r in rewrites for name in r.files]
        files += [*(f"store/{address}" for address in deletions), *edited]
        listed = _list_records(targets, with_text=not yes)
        return Erasure(yes, listed, files, models, eraser.users_files(), _remaining(target, models))


def _publish(run: Run, with_report: bool, name: str = "") -> None:
    """Bring the public folders up to date with the store, and write the report and cards anew.

    `name` is the run's, if its folder is still a temporary one.
    """
    current = run.record["current"]
    for folder, stages in PUBLIC_FOLDERS.items():
        if "train" not in stages:
            is_finished = all(stage in current for stage in stages)
            run.publish(folder, *(run.artifact(stage) for stage in stages if is_finished))
    write_dataset_config(run.folder / "corpus")
    outputs, trainings = open_outputs(run), [t.copy() for t in run.record["trainings"]]
    outputs.name = name or outputs.name
    for training in trainings:  # the reports that they name are gone
        training["stages"] = {n: key for n, key in training["stages"].items() if n != "report"}
    run.update_record(trainings=trainings)
    if with_report:
        run.update_record(
            stages=run.record["stages"] | {"report": report_stage(outputs).cache_key.to_json()},
            current=[*dict.fromkeys([*current, "report"])],
        )
    publish_report(run, outputs)
    if "train" not in current and not (run.folder / "models").exists():
        finished = (find_finished_models(run.store, key)[:1] for key in run.last_phases.values())
        run.publish("models", *(model for models in finished for model in models))


def _left_out(run: Run, checkpoints: bool, audit: bool) -> list[str]:
    """Say what a copy of this run lacks."""
    lacks = ["the places of the raw files", "outputs of earlier builds, ablations and logs"]
    if not audit:
        lacks[:0] = [
            "the text of removed records, what edits and masks replaced, and `meta`",
            "personal data in file names and URLs, blocked URLs, and evaluation prompts",
        ]
    built = without_replays(trainings := run.record["trainings"])
    if {key for training in built for key in training["phases"].values()} - {
        *run.last_phases.values()
    }:
        lacks.append("earlier models")
    if built != trainings or run.store.addresses(PROOFS):
        lacks.append("proofs, and the models that they replayed")
    if run.last_phases and not checkpoints:
        keys = run.record["trainings"][-1]["keys"]
        lacks.append("checkpoints")
        lacks += [
            f"the steps so far of the unfinished phase '{phase}', which starts again"
            for phase, key in run.last_phases.items()
            if has_trained_steps(run.store, keys[phase])
            and not find_finished_models(run.store, key)
        ]
    return lacks


def _list_records(targets: ErasureTargets, with_text: bool) -> list[ErasedRecord]:
    """List each id once, the named ones first."""
    texts = {record.id: record.text for record in targets.all_records()}
    return [
        ErasedRecord(
            record,
            record in targets.named,
            mask_text(texts[record])[:_EXCERPT_CHARACTERS] if with_text else None,
        )
        for record in sorted(texts, key=lambda record: record not in targets.named)
    ]


def _remaining(run: Run, models: Sequence[ExposedModel]) -> list[str]:
    """Say what an erasure cannot reach in this run."""
    store, remaining = run.store, []
    if models:
        remaining.append("the weights and checkpoints of the models that were trained on it")
    if (run.folder / "ablation").exists():
        remaining.append(
            "the weights of the models in ablation/, which may have been trained on it"
        )
    if any("parts" in tokenizer.facts for tokenizer in store.find_all("tokenizer")):
        remaining.append("what the tokenizer's vocabulary owes to it")
    if any("quality" in cleaned.facts for cleaned in store.find_all("clean")):
        remaining.append("what the quality scorer may have learnt from it")
    return [
        *remaining,
        "its id, file name, size, signals, hashes and any reason for its removal",
        "the raw files, and exports and copies of the run",
    ]
