"""Reading a stored proof. `tests/api/test_proof.py` makes real ones."""

import json
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from smokyquartz import QuartzError
from smokyquartz.lineage.proofs import PROOF_FILE, Proof, ProofCost, read_proof

PROOF = Proof(
    *("key", {"text": "a"}, ["en/a.jsonl:1"], "model", "base", 4, 2.0, float("inf"), [2.1]),
    *(None, None, [None], 9, [9], "raises the loss", True, None, None),
    cost=ProofCost("base", 0, 2, 8, 512, 1.5),
    notes=[],
)


def test_a_proof_is_read_as_it_was_written_and_a_damaged_one_is_named(tmp_path):
    artifact, fields = SimpleNamespace(folder=tmp_path), asdict(PROOF)
    (file := tmp_path / PROOF_FILE).write_text(json.dumps(fields))
    assert read_proof(artifact) == PROOF
    damaged = ["", "[]", "{}", "\0", *(json.dumps(fields | {name: [[]]}) for name in fields)]
    for content in damaged:
        file.write_text(content)
        with pytest.raises(QuartzError, match="is damaged"):
            read_proof(artifact)
