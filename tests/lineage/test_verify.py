import json
import os
import shutil

import pytest
from support import edit, quartz

import smokyquartz
from smokyquartz.core.store.artifacts import read_manifest, write_manifest
from smokyquartz.core.store.files import describe_file
from smokyquartz.core.store.run import Run
from smokyquartz.lineage import verify


def difference(run, **options):
    return smokyquartz.verify(run, progress=False, **options).difference


def forge(artifact, name):
    """Make the artifact's manifest agree with its changed file."""
    cache_key, files, facts, parts, _ = read_manifest(artifact.folder)
    write_manifest(
        artifact.folder,
        cache_key,
        files | {name: describe_file(artifact.folder / name)},
        facts,
        parts,
    )


def checkpoints(run):
    return list(run.glob("store/phases/*/checkpoints/*"))


def test_a_sound_run_is_checked_from_its_raw_files_to_its_steps(project):
    result = smokyquartz.verify(project / "run", progress=False)
    assert (result.ok, result.raw_files, result.steps, result.unchecked) == (True, 3, 34, [])


def test_the_final_weights_copied_over_a_checkpoints_fail_and_the_file_is_named(project):
    run = project / "run"
    key = Run(run).last_phases["base"]
    file = next(run.glob(f"store/phases/{key}/checkpoints/*/model.safetensors"))
    shutil.copyfile(run / "models/long/model.safetensors", file)
    result = quartz("verify", run, "--json")
    assert result.returncode == 1
    assert f"{file} has changed" in result.stderr
    assert json.loads(result.stdout)["ok"] is False


def test_a_whole_checkpoint_in_the_place_of_another_fails(project):
    first, second, *_ = checkpoints(project / "run")
    shutil.copytree(first, second, dirs_exist_ok=True)
    assert difference(project / "run") == f"{second}/manifest.json is that of another output."


@pytest.mark.parametrize(
    "pattern",
    [
        "raw/en.jsonl",
        "run/store/clean-part/*/audit/*",
        "run/store/encode-part/*/train/tokens.bin",
        "run/store/index-part/*/*.arrow",
        "run/corpus/*",
        "run/models/long/model.safetensors",
    ],
)
def test_one_changed_bit_is_found_though_size_and_time_are_the_same(project, pattern):
    file = next(project.glob(pattern))
    status, content = file.stat(), bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert f"{file} has changed" in difference(project / "run")


@pytest.mark.parametrize("stage", ["clean", "train"])
def test_a_changed_figure_in_a_manifest_is_found(project, stage):
    file = Run(project / "run").artifact(stage).folder / "manifest.json"
    edit(file, '"kept": ' if stage == "clean" else '"loss": ', '"other": ')
    assert difference(project / "run") == f"{file} has changed."


def test_a_file_added_to_a_checkpoint_fails_and_one_in_a_public_folder_is_listed(project):
    run = project / "run"
    folder = checkpoints(run)[0]
    for file in (folder / ".DS_Store", run / "corpus/more.parquet"):
        file.touch()
    result = smokyquartz.verify(run, progress=False)
    assert (result.ok, result.foreign) == (True, ["corpus/more.parquet"])
    (folder / "model-2.safetensors").touch()
    assert difference(run).startswith(f"{folder}/model-2.safetensors has been added")


def test_a_checkpoint_that_a_running_build_discards_is_no_difference(project, monkeypatch):
    folder, read = checkpoints(project / "run")[0], verify.digest_file

    def read_beside_a_build(path):
        if "clean-part" in path.parts or folder in path.parents:
            shutil.rmtree(folder, ignore_errors=True)
        return read(path)

    monkeypatch.setattr(verify, "digest_file", read_beside_a_build)
    assert difference(project / "run") is None
    assert not folder.exists()


@pytest.mark.parametrize("damage", ["{}", "[]", "another"])
def test_a_build_mends_a_manifest_that_verify_names(project, damage):
    run = project / "run"
    first, second, *_ = (part.folder for part in Run(run).artifact("encode").parts)
    if damage == "another":
        shutil.copytree(second, first, dirs_exist_ok=True)
    else:
        (first / "manifest.json").write_text(damage)
    assert difference(run).startswith(f"{first}/manifest.json")
    smokyquartz.build(project / "recipe.toml", run, progress=False)
    assert difference(run) is None


def test_an_index_that_trace_built_is_checked(project):
    run = project / "other"
    smokyquartz.clean(project / "raw/en.jsonl", run, progress=False)
    smokyquartz.trace(run, "the", progress=False)
    assert difference(run) is None
    (file := next(run.glob("store/index-part/*/*.arrow"))).write_text("changed")
    assert difference(run).startswith(f"{file} has changed")


def test_the_first_thing_in_the_chain_is_the_one_named(project):
    (project / "run/tokenizer/tokenizer.json").unlink()
    assert difference(project / "run").endswith("tokenizer/tokenizer.json is missing.")
    edit(project / "raw/zh.jsonl", "的", "地")
    assert difference(project / "run").startswith(f"The raw file {project / 'raw/zh.jsonl'}")


def test_raw_files_that_are_gone_are_reported_as_not_checked(project):
    smokyquartz.build(project / "recipe.toml", project / "run", progress=False)
    (project / "raw/en.jsonl").unlink()
    result = smokyquartz.verify(project / "run", progress=False)
    assert (result.ok, result.raw_files, result.unchecked) == (True, 2, ["en/en.jsonl"])


def test_tokens_with_a_forged_manifest_are_not_those_that_were_trained_on(project):
    part = Run(project / "run").artifact("encode").parts[0]
    (part.folder / "train/tokens.bin").write_bytes(bytes(part.files["train/tokens.bin"]["size"]))
    forge(part, "train/tokens.bin")
    assert "'train'" in difference(project / "run")


def test_a_step_whose_batch_is_not_the_one_that_the_data_gives(project):
    model, name = Run(project / "run").artifact("train").parts[0], "models/base/metrics.jsonl"
    step = json.loads((model.folder / name).read_text().splitlines()[6])
    edit(model.folder / name, step["batch_digest"], "0" * 16)
    forge(model, name)
    assert difference(project / "run", model="base").startswith("Step 7 of 'base' trained on")


def test_an_earlier_model_is_checked_against_its_own_inputs(project):
    run = project / "run"
    key, tokens = Run(run).last_phases["long"], Run(run).artifact("encode").parts[0].folder
    edit(project / "recipe.toml", "english = 300", "english = 200")
    smokyquartz.build(project / "recipe.toml", run, until="encode", retrain=True, progress=False)
    assert smokyquartz.verify(run, model=key, progress=False).steps == 34
    (tokens / "train/tokens.bin").unlink()
    assert difference(run) is None
    assert difference(run, model=key) == f"{tokens}/train/tokens.bin is missing."


def test_an_earlier_model_whose_weights_are_gone_fails(project):
    run, key = project / "run", Run(project / "run").last_phases["long"]
    edit(project / "recipe.toml", "steps = 4", "steps = 2")
    smokyquartz.build(project / "recipe.toml", run, until="encode", retrain=True, progress=False)
    shutil.rmtree(run / "store/phases" / key)
    assert f"phases/{key}/model" in difference(run, model=key)


def test_a_raw_file_that_was_edited_and_built_from_is_no_fault_of_the_earlier_model(project):
    run, key = project / "run", Run(project / "run").last_phases["long"]
    edit(project / "raw/zh.jsonl", "的", "地")
    smokyquartz.build(project / "recipe.toml", run, until="dedup", retrain=True, progress=False)
    result = smokyquartz.verify(run, model=key, progress=False)
    assert (result.ok, result.unchecked) == (True, ["zh/zh.jsonl"])


def test_a_damaged_line_of_metrics_is_named(project):
    file = next(project.glob("run/store/phases/*/*/*/models/base/metrics.jsonl"))
    status = file.stat()
    file.write_bytes(b"\xff" + file.read_bytes()[1:])
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))  # as after a disk fault
    with pytest.raises(smokyquartz.QuartzError, match=r"Line 1 of the metrics\.jsonl of 'base'"):
        smokyquartz.batch(project / "run", step=1)
