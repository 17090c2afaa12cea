"""Earlier corpora that no build can make again, since their raw files are gone or have changed.

Whether that is so is worked out from the store whenever it matters, because raw files may be
deleted long after their corpus was replaced. `gc` keeps such a corpus, and `restore` makes a run
of it.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from smokyquartz.core import progress
from smokyquartz.core.corpus import write_dataset_config
from smokyquartz.core.errors import QuartzError
from smokyquartz.core.store.artifacts import MANIFEST_FILE, Artifact, read_manifest
from smokyquartz.core.store.cache_key import CacheKey
from smokyquartz.core.store.erasures import read_erasures, write_erasures
from smokyquartz.core.store.files import atomic_write, link_or_copy
from smokyquartz.core.store.record import CorpusRecord, RunRecord
from smokyquartz.core.store.run import Run
from smokyquartz.data.dedup.inputs import CLEANED_TEXT, cleaned_text_digest
from smokyquartz.pipeline import PUBLIC_FOLDERS

_MIN_KEY_PREFIX, _MAX_LISTED = 6, 3


@dataclass(frozen=True)
class EarlierCorpus:
    """A corpus in the store that holds the only copy of some raw files' text."""

    key: str  # that of its clean stage
    sources: list[str]
    lost_files: list[str]  # as `SOURCE/FILE`: gone, changed, or not on this machine
    documents: int  # that cleaning kept
    addresses: list[str]  # of its outputs of `clean` and `dedup`


def earlier_corpora(run: Run) -> list[EarlierCorpus]:
    """List the stored corpora, other than the present one, that no build can make again."""
    present = run.last_cache_key("clean")
    corpora = []
    for address in run.store.addresses("clean"):
        manifest = read_manifest(run.store.root / address)
        if not manifest or (present and present.address == address):
            continue
        if lost := _lost_files(run, manifest.cache_key, present):
            sources, key = manifest.facts["sources"], manifest.cache_key.key
            documents = sum(source["kept"] for source in sources.values())
            addresses = [address, *filter(None, [_dedup_address(run, key)])]
            corpora.append(EarlierCorpus(key, [*sources], [*lost], documents, addresses))
    return corpora


def record_replaced_corpus(run: Run, new: CacheKey) -> None:
    """Note the recipe of the corpus that `new` replaces, and warn if it cannot be made again."""
    old, record = run.last_cache_key("clean"), run.record
    if not old or old.key == new.key:
        return
    entry = CorpusRecord(recipe=record.get("recipe", {}), locations=record.get("locations", {}))
    if "dedup" in record["current"]:
        entry["dedup"] = CacheKey(**record["stages"]["dedup"]).key
    run.update_record(corpora=record.get("corpora", {}) | {old.key: entry})
    # A file that the new corpus was made from too has not been lost, wherever it is now.
    reread = {*new.inputs.values()}
    if {*_raw_files(old).values()} <= reread:
        return
    if lost := [
        name for name, digest in _lost_files(run, old, new).items() if digest not in reread
    ]:
        more = f" and {len(lost) - _MAX_LISTED:,} more" if lost[_MAX_LISTED:] else ""
        progress.log(
            "The corpus that this replaces cannot be made again, since its raw files have changed "
            f"or are gone ({', '.join(lost[:_MAX_LISTED])}{more}). It stays in the store: `quartz "
            f"restore {run.display_path} {old.key[:12]} --out NEW` brings it back."
        )


def find_corpus_key(run: Run, name: str) -> str:
    """Return the key of a stored corpus, given a prefix of it."""
    for address in run.store.addresses("clean"):
        key = address.partition("/")[2]
        if len(name) >= _MIN_KEY_PREFIX and key.startswith(name):
            return key
    known = "".join(f"\n  {c.key}  {', '.join(c.sources)}" for c in earlier_corpora(run))
    raise QuartzError(
        f"{run.display_path} has no corpus '{name}'. "
        + (f"Give one of these keys:{known}" if known else "It keeps no earlier one.")
    )


def restore_corpus(run: Run, key: str, target: Run) -> dict[str, Artifact[Any, Any]]:
    """Make the new run `target` of a stored corpus, by hard links. Returns its stages' outputs."""
    addresses = filter(None, [f"clean/{key}", _dedup_address(run, key)])
    stages = {a.cache_key.name: a for a in map(run.store.open, addresses) if a}
    if "clean" not in stages:
        raise QuartzError(f"{run.store.root}/clean/{key} or one of its shards is damaged.")
    is_present = stages["clean"].cache_key == run.last_cache_key("clean")
    recorded = run.record if is_present else run.record.get("corpora", {}).get(key, CorpusRecord())
    unknown: dict[str, Any] = {"sources": {n: {} for n in stages["clean"].facts["sources"]}}
    fields = RunRecord(
        recipe=recorded.get("recipe") or unknown, locations=recorded.get("locations", {})
    )
    with target.locked():
        if erasures := read_erasures(run.store):
            write_erasures(target.store, erasures)
        for artifact in stages.values():
            _link_artifact(artifact, target)
        stages = {n: a for n, old in stages.items() if (a := target.store.open(old.address))}
        target.record_stages(stages.values(), **fields)
        for folder, names in PUBLIC_FOLDERS.items():
            target.publish(folder, *(stages[name] for name in names if name in stages))
        write_dataset_config(target.folder / "corpus")
    return stages


def _link_artifact(artifact: Artifact[Any, Any], target: Run) -> None:
    for part in artifact.parts:
        _link_artifact(part, target)
    folder = target.store.folder(artifact.cache_key)
    with atomic_write(folder, target.store.scratch, keep_existing=True) as temporary:
        for name in (*artifact.files, MANIFEST_FILE):
            link_or_copy(artifact.folder / name, temporary / name)


def raw_file_paths(run: Run, key: CacheKey) -> Iterator[Path | None]:
    """Yield where each raw file of a clean stage was read. None stands for a remote one."""
    return (run.digest_cache.location(n, digest) for n, digest in _raw_files(key).items())


def _raw_files(key: CacheKey) -> dict[str, str]:
    """Return the digest of each raw file in the key of a clean stage, by name."""
    sources = tuple(f"{name}/" for name in key.settings.get("sources", ()))
    return {name: digest for name, digest in key.inputs.items() if name.startswith(sources)}


def _lost_files(run: Run, old: CacheKey, present: CacheKey | None) -> Mapping[str, str]:
    """Find the raw files that a build would need to make `old` again, and does not have."""
    # A file may have moved, and so be known to the present corpus by another name.
    names = {digest: name for name, digest in _raw_files(present).items()} if present else {}
    sources = _sources_with_own_shards(run, old, present)

    def is_available(name: str, digest: str) -> bool:
        known = {name, names.get(digest, name)}
        paths = [*filter(None, (run.digest_cache.location(n, digest) for n in known))]
        for path in paths:
            with suppress(OSError):
                if run.digest_cache.digest(path) == digest:
                    return True
        return not paths and digest in names  # a remote file that the run still reads

    return {
        name: digest
        for name, digest in _raw_files(old).items()
        if name.partition("/")[0] in sources and not is_available(name, digest)
    }


def _sources_with_own_shards(run: Run, old: CacheKey, present: CacheKey | None) -> set[str]:
    """Find the sources of `old` that have a stored shard which the present corpus lacks."""
    then, now = (key and read_manifest(run.store.folder(key)) for key in (old, present))
    own = {*(then.parts if then else ())} - {*(now.parts if now else ())}
    shards = (read_manifest(run.store.root / address) for address in own)
    return {shard.facts["source"] for shard in shards if shard}


def _dedup_address(run: Run, key: str) -> str | None:
    """Find the output of dedup that went with a clean stage: the recorded one, or the newest."""
    recorded = run.record.get("corpora", {}).get(key, CorpusRecord()).get("dedup")
    addresses = run.store.addresses("dedup")
    if f"dedup/{recorded}" in addresses:
        return f"dedup/{recorded}"
    if not (cleaned := run.store.open(f"clean/{key}")):
        return None
    digest = cleaned_text_digest(cleaned)
    matching = [
        address
        for address in addresses
        if (manifest := read_manifest(run.store.root / address))
        and manifest.cache_key.inputs.get(CLEANED_TEXT) == digest
    ]
    return max(matching, key=lambda a: (run.store.root / a).stat().st_mtime_ns, default=None)
