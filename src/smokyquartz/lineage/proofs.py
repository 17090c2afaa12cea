"""The result of a proof, and its place in the store. Its fields are the keys of `--json`."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import TypeAdapter

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.store.artifacts import MANIFEST_FILE, Artifact, StageOutput
from smokyquartz.core.store.cache_key import CacheKey
from smokyquartz.core.store.facts import Json
from smokyquartz.core.store.files import digest_json, read_json, write_json
from smokyquartz.core.store.run import Run
from smokyquartz.lineage.provenance import recorded_models

PROOFS, PROOF_FILE, _VERSION = "proof", "proof.json", 1

Verdict = Literal["raises the loss", "lowers the loss", "no measurable effect", "untested"]


class Measurement(NamedTuple):
    """What one model does with a query."""

    loss: float  # in nats per token
    answer: str | None = None  # its greedy answer, if the query has a prompt


@dataclass(frozen=True)
class ProofCost:
    """The training that a proof had to do. Replays that were in the store cost nothing."""

    start_phase: str  # where the replay without the documents leaves the original
    start_step: int  # the checkpoint that it starts from, or 0
    replays: int  # with the controls
    steps: int  # of all replays together
    tokens: int
    seconds: float  # estimated from the speed of the original training


@dataclass(frozen=True)
class Proof:
    """A model's loss and answer, and those of its replays without some documents."""

    key: str
    query: Json
    documents: list[str]
    model: str  # the key of the original
    phase: str
    step: int
    loss: float
    loss_without: float
    controls: list[float]  # the loss of each replay without random documents
    answer: str | None
    answer_without: str | None
    control_answers: list[str | None]
    tokens: int  # that were masked, each counted as often as it was read
    control_tokens: list[int]
    verdict: Verdict  # what masking the documents does; "untested" with no controls
    # Whether the replayed steps before the first masked batch, if any, had the original losses.
    exact: bool | None
    replayed_model: str | None  # its key, for `--model`. None once `gc` has deleted it.
    replayed_folder: str | None  # its path in the run. None also for a checkpoint.
    cost: ProofCost
    notes: list[str]  # what limits this proof


def proof_key(model: str, step: int, documents: list[str], query: Json, controls: Json) -> CacheKey:
    """Return a proof's cache key, which holds only digests of the ids and of the query."""
    inputs = {"the documents": digest_json(sorted(documents)), "the query": digest_json(query)}
    return CacheKey(PROOFS, _VERSION, {"model": model, "step": step, **controls}, inputs)


def store_proof(run: Run, cache_key: CacheKey, proof: Proof) -> None:
    """Store a proof, in place of any earlier one with that key. The run must be locked."""

    def write(folder: Path) -> StageOutput:
        write_json(folder / PROOF_FILE, asdict(proof))
        return StageOutput({})

    run.store.make(cache_key, write)


def list_proofs(run: Run) -> list[Proof]:
    """Read the run's proofs, the newest first."""
    stored = run.store.find_all(PROOFS)
    stored.sort(key=lambda artifact: -(artifact.folder / MANIFEST_FILE).stat().st_mtime_ns)
    models = {model.key for model in recorded_models(run)}
    return [
        proof
        if proof.replayed_model in models
        else replace(proof, replayed_model=None, replayed_folder=None)
        for proof in map(read_proof, stored)
    ]


def read_proof(artifact: Artifact[Any, Any]) -> Proof:
    """Read a proof as it was stored, and raise a QuartzError if its file is damaged."""
    try:
        return TypeAdapter(Proof).validate_python(read_json(artifact.folder / PROOF_FILE))
    except ValueError as error:
        raise QuartzError(
            f"{artifact.folder / PROOF_FILE} is damaged. Delete its folder, and prove again."
        ) from error
