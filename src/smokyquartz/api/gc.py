"""Free the space that nothing in a run uses."""

import shutil
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from smokyquartz.lineage.origin import Model, models_of
from smokyquartz.lineage.unused import unused_entries
from smokyquartz.store.run import Run


@dataclass(frozen=True)
class Collection:
    unused: list[str]  # paths in the run
    bytes: int
    kinds: dict[str, int]  # those bytes, by the kind of entry
    deleted: bool
    earlier_models: list[Model]  # they stay, with all their inputs


def gc(run: str | PathLike[str], *, yes: bool = False) -> Collection:
    """List what neither the run nor any model in its store uses. With `yes`, delete it."""
    opened = Run(Path(run))
    opened.must_exist()
    with ExitStack() as locks:
        if yes:
            locks.enter_context(opened.locked())
            locks.enter_context(opened.beside_builds())
        unused, kinds = unused_entries(opened), Counter[str]()
        for folder in (opened.store.root / address for address in unused):
            kinds[folder.parent.name] += sum(path.stat().st_size for path in folder.rglob("*"))
            if yes:
                shutil.rmtree(folder)
    earlier = [m for m in models_of(opened) if m.key not in opened.last_phases.values()]
    return Collection([f"store/{a}" for a in unused], kinds.total(), dict(kinds), yes, earlier)
