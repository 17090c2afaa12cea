"""`export` of a model: as GGUF, in bf16, and to a Hub that the test serves on 127.0.0.1."""

import base64
import json
import os
from http.server import BaseHTTPRequestHandler

import pytest
import torch
from gguf_support import assert_same_greedy_text, assert_same_ids, assert_same_probabilities
from huggingface_hub import constants
from llama_cpp import FULL_PRECISION, llama_server
from reading_support import serving
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from smokyquartz import export, split_text
from smokyquartz.core.errors import QuartzError
from smokyquartz.core.store.files import digest_file
from smokyquartz.tokens.tokenizer.vocabulary import write_tokenizer_config

CARDS = ["DATA_CARD.md", "README.md", "raw_files.sha256"]


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-3), (None, 0.01), ("Q8_0", 0.05)])
def test_a_run_with_our_tokenizer_works_in_llama_cpp(built_run, tmp_path, dtype, tolerance):
    done = export(built_run, tmp_path, format="gguf", dtype=dtype, progress=False)
    assert (done.phase, done.step) == ("long", 4)
    assert {*done.files} == {*CARDS, "Modelfile", "model.gguf"}
    card = (tmp_path / "README.md").read_text("utf-8")
    assert digest_file(tmp_path / "model.gguf") in card
    assert "transformers" not in card
    with llama_server(tmp_path / "model.gguf", *FULL_PRECISION) as server:
        assert_same_ids(server, built_run / "models/long")
        assert_same_probabilities(server, built_run / "models/long", tolerance)
        if dtype == "f32":  # rounding can break a tie between two tokens the other way
            assert_same_greedy_text(server, built_run / "models/long")


@pytest.mark.parametrize("step", [10, 30])
def test_a_checkpoint_and_its_folder_give_the_same_gguf(built_run, tmp_path, step):
    export(built_run, tmp_path / "folder", step=step, progress=False)
    export(built_run, tmp_path / "direct", format="gguf", step=step, progress=False)
    converted = export(tmp_path / "folder", tmp_path / "converted", format="gguf", progress=False)
    assert converted.files == ["Modelfile", "model.gguf"]
    for name in converted.files:
        assert digest_file(converted.folder / name) == digest_file(tmp_path / "direct" / name)


def test_a_phase_and_a_step_can_follow_the_run(built_run, tmp_path):
    phase = export(f"{built_run}@base", tmp_path / "phase", format="GGUF", progress=False)
    assert (phase.phase, phase.step, {*phase.files} > {*CARDS}) == ("base", 30, True)
    step = export(f"{built_run}@base:10", tmp_path / "step", progress=False)
    assert (step.phase, step.step, "model.safetensors" in step.files) == ("base", 10, True)
    with pytest.raises(QuartzError, match="not the checkpoint of --phase"):
        export(f"{built_run}@base", tmp_path / "both", phase="long")


def test_a_tilde_is_the_home_folder_and_never_a_new_one(built_run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").symlink_to(built_run)
    assert export("~/run", "~/out", format="model", progress=False).folder == tmp_path / "out"
    assert split_text("~/run@base", "quartz").ids == split_text(built_run, "quartz").ids
    assert not (tmp_path / "~").exists()
    with pytest.raises(QuartzError, match="does not exist"):
        export("~nobody-has-this-name", "gguf", format="gguf")


def test_a_model_exports_in_bf16_with_no_path_in_its_tokenizer(built_run, tmp_path, monkeypatch):
    def with_paths(config, folder):
        paths = {"name_or_path": "/home/me/tokenizer", "vocab_file": "/home/me/vocab.json"}
        write_tokenizer_config(config | paths, folder)

    monkeypatch.setattr("smokyquartz.training.plan.write_tokenizer_config", with_paths)
    export(built_run, tmp_path, dtype="bf16", progress=False)
    assert "/home/me" not in (tmp_path / "tokenizer_config.json").read_text()
    exact = load_file(built_run / "models/long/model.safetensors")
    rounded = {name: weight.bfloat16() for name, weight in exact.items()}
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), rounded, rtol=0, atol=0)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.bfloat16
    assert digest_file(tmp_path / "model.safetensors") in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "q8_0"}, "gguf takes f16, q8_0"),
        ({"format": "gguf", "dtype": "q4_k"}, "no --dtype q4_k.*llama-quantize"),
        ({"format": "jsonl", "dtype": "bf16"}, "--dtype is for a model"),
        ({"format": "megatron", "push": "lab/tokens"}, "--push is for a model"),
        ({"format": "gguf", "public": True}, "with --push"),
    ],
)
def test_options_that_do_not_go_together_are_refused(built_run, tmp_path, hub, options, message):
    with pytest.raises(QuartzError, match=message):
        export(built_run, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


class Hub(BaseHTTPRequestHandler):
    """The part of the Hub's API that an upload uses, with Git LFS for the weights."""

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, home = self.path.partition("?")[0], f"http://{self.headers['Host']}"
        name = "/".join(path.split("/")[3:5])
        if path.startswith("/lfs/"):
            self.blobs[path.removeprefix("/lfs/")] = body
            return self.reply({})
        if self.headers["Authorization"] != "Bearer hf_writer":
            return self.reply({"error": "Invalid user token."}, 401)
        if path == "/api/whoami-v2":
            return self.reply({"name": "me"})
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in self.repos else 200
            private = asked.get("private") or asked.get("visibility") == "private"
            self.repos.setdefault(name, {"private": private, "files": {}})
            return self.reply({"url": f"{home}/{name}"}, status)
        if path.endswith("/objects/batch"):
            objects = [
                blob | {"actions": {"upload": {"href": f"{home}/lfs/{blob['oid']}"}}}
                for blob in json.loads(body)["objects"]
            ]
            return self.reply({"objects": objects})
        if name not in self.repos:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        return self.reply(*self.in_repository(name, path, body, home))

    do_GET = do_POST = do_PUT = handle_request  # noqa: N815

    def in_repository(self, name, path, body, home):
        repo = self.repos[name]
        if "/tree/" in path:
            entry = {"type": "file", "oid": "0" * 40, "size": 1}
            return [[entry | {"path": file} for file in repo["files"]]]
        if "/preupload/" in path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {
                p: "lfs" if p.endswith((".gguf", ".safetensors")) else "regular" for p in paths
            }
            files = [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
            return [{"files": files}]
        if "/commit/" not in path:
            siblings = [{"rfilename": file} for file in repo["files"]]
            return [{"id": name, "private": repo["private"], "siblings": siblings}]
        if repo.get("is_full"):
            return {"error": "Storage limit reached"}, 403
        for line in map(json.loads, body.splitlines()):
            match line["key"], line["value"]:
                case "file", file:
                    repo["files"][file["path"]] = base64.b64decode(file["content"])
                case "lfsFile", file:
                    repo["files"][file["path"]] = self.blobs[file["oid"]]
                case "deletedFile", file:
                    del repo["files"][file["path"]]
        return [{"commitUrl": f"{home}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40}]

    def reply(self, value, status=200, headers=None):
        body = json.dumps(value).encode()
        self.send_response(status)
        for header in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    """The repositories of a Hub on 127.0.0.1, which takes the real one's place."""
    Hub.repos, Hub.blobs = {}, {}
    with serving(Hub) as address:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://{address}")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_writer")
        yield Hub.repos


@pytest.mark.parametrize(("format", "public"), [(None, False), ("gguf", True)])
def test_a_model_and_its_cards_are_pushed(built_run, tmp_path, hub, format, public):
    done = export(built_run, tmp_path, format=format, push="small", public=public, progress=False)
    assert done.url == f"{constants.ENDPOINT}/me/small"
    assert hub["me/small"]["private"] != public
    expected = {name: (tmp_path / name).read_bytes() for name in {*done.files} - {"metrics.jsonl"}}
    assert hub["me/small"]["files"] == expected
    assert expected.keys() > {*CARDS}
    assert not any(os.fsencode(built_run.parent) in data for data in expected.values())


def test_a_second_push_replaces_the_weights_and_keeps_other_files(built_run, tmp_path, hub):
    files = ["DATA_CARD.md", "LICENSE", "model-00001-of-00002.safetensors"]
    hub["lab/m"] = {"private": True, "files": dict.fromkeys(files, b"old"), "is_full": True}
    with pytest.raises(QuartzError, match=r"Cannot upload to lab/m: .*Storage limit"):
        export(built_run, tmp_path, push="lab/m", progress=False)
    hub["lab/m"]["is_full"] = False
    export(built_run, tmp_path, push="lab/m", progress=False)
    assert [name for name, data in hub["lab/m"]["files"].items() if data == b"old"] == ["LICENSE"]


@pytest.mark.parametrize(
    ("options", "token", "message"),
    [
        ({"push": "lab/open"}, "hf_writer", "is public. Add --public"),
        ({"push": "lab/other", "public": True}, "hf_writer", "is private"),
        ({"push": "lab/other"}, "hf_writer", "could write over"),
        ({"push": "a/b/c"}, "hf_writer", "Check the name"),
        ({"push": "lab/new"}, "hf_expired", "hf auth login"),
    ],
)
def test_a_push_is_refused_before_any_work(
    built_run, tmp_path, hub, monkeypatch, options, token, message
):
    hub["lab/open"] = {"private": False, "files": {}}
    hub["lab/other"] = {"private": True, "files": {"README.md": b"theirs"}}
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(QuartzError, match=message):
        export(built_run, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    assert [repo["files"] for repo in hub.values()] == [{}, {"README.md": b"theirs"}]
