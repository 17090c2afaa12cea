"""Read every file of a model's chain again, and compare it with its recorded digest."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from smokyquartz import progress
from smokyquartz.lineage.origin import Origin
from smokyquartz.store.entries import MANIFEST
from smokyquartz.store.files import digest_file, read_json
from smokyquartz.store.run import Run
from smokyquartz.store.spec import Spec

_THREADS = 8


class DifferenceError(Exception):
    """Its message names what differs."""


class Expected(NamedTuple):
    path: Path
    name: str  # for a message
    sha256: str


def raw_files(origin: Origin) -> tuple[list[Expected], list[str]]:
    """The user's files that are where a build last read them, and the names of the others."""
    inputs = {name: d for spec in origin.specs.values() for name, d in spec.inputs.items()}
    latest = origin.run.note("stages")["clean"]["inputs"]
    sources = tuple(f"{name}/" for name in origin.specs["clean"].settings["sources"])
    here, elsewhere = [], []
    for name, digest in inputs.items():
        path = origin.run.memo.place(f"{name} {digest}")
        # An earlier model's file may since have been edited and built from, which is no damage.
        if path and path.is_file() and latest.get(name, digest) == digest:
            here.append(Expected(path, f"The raw file {path}", digest))
        elif path or name.startswith(sources):
            elsewhere.append(name)
    return here, elsewhere


def stored_files(run: Run, address: str) -> Iterator[Expected]:
    """Those of an entry's parts, and then its own. Sizes and times are not trusted."""
    folder = run.store.root / address
    try:
        manifest = read_json(folder / MANIFEST)
        spec, parts, files = Spec(**manifest["spec"]), manifest["parts"], manifest["files"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DifferenceError(f"{folder / MANIFEST} is missing or damaged.") from error
    if spec.address != address:
        raise DifferenceError(f"{folder / MANIFEST} is that of another output.")
    for part in parts:
        yield from stored_files(run, part)
    for name, file in files.items():
        yield Expected(folder / name, str(folder / name), file["sha256"])


def public_files(run: Run) -> list[Expected]:
    """But for those that a build is still writing."""
    published = run.note("published").items()
    return [Expected(run.folder / n, str(run.folder / n), f["sha256"]) for n, f in published if f]


def compare(files: Sequence[Expected], label: str) -> int:
    """Gives how many different files were read. One with several names is read once."""
    by_identity: dict[tuple[object, int], list[Expected]] = {}
    for file in dict.fromkeys(files):
        status = file.path.stat() if file.path.is_file() else None
        identity = ((status.st_dev, status.st_ino), status.st_size) if status else (file, 0)
        by_identity.setdefault(identity, []).append(file)
    sizes = [identity[-1] for identity in by_identity]
    with ThreadPoolExecutor(_THREADS) as pool, progress.track(label, sum(sizes)) as bar:
        digests = pool.map(_digest, (names[0].path for names in by_identity.values()))
        try:
            for names, size, digest in zip(by_identity.values(), sizes, digests, strict=True):
                if wrong := [file for file in names if file.sha256 != digest]:
                    raise DifferenceError(_describe(wrong, digest))
                bar.update(bar.done + size)
        finally:
            pool.shutdown(cancel_futures=True)
    return len(by_identity)


def _digest(path: Path) -> str | None:
    return digest_file(path) if path.is_file() else None


def _describe(names: Sequence[Expected], digest: str | None) -> str:
    name = names[-1].name + "".join(f" (the same file as {other.name})" for other in names[:-1])
    if digest is None:
        return f"{name} is missing."
    return f"{name} has changed: its SHA-256 starts {digest[:12]}, not {names[0].sha256[:12]}."
