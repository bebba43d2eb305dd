"""Revisions of a hub model, from the hub client's own cache. It is kept offline."""

import json

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import filter_repo_objects

from kvtier.core.errors import SetupError
from kvtier_workers.checkpoint import find_model
from kvtier_workers.vllm.identity import local_folder

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture(autouse=True)
def snapshots(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--acme--tiny"
    (repository / "refs").mkdir(parents=True)
    for name, commit in (("v1", OLD), ("main", NEW)):
        (repository / "refs" / name).write_text(commit)
        (folder := repository / "snapshots" / commit).mkdir(parents=True)
        (folder / "config.json").write_text("{}")
        (folder / "model.safetensors").touch()
    return repository / "snapshots"


@pytest.mark.parametrize(("revision", "commit"), [(None, NEW), ("v1", OLD), (OLD, OLD)])
def test_a_revision_chooses_its_own_files(snapshots, revision, commit):
    assert find_model("acme/tiny", revision) == snapshots / commit


def test_an_unknown_revision_is_named_and_never_replaced_by_main():
    with pytest.raises(SetupError, match=r"acme/tiny.* at --revision .*v2.* the model hub did not supply it"):
        find_model("acme/tiny", "v2")


@pytest.mark.parametrize("find", [find_model, local_folder])
def test_files_that_were_never_needed_are_not_missed(snapshots, find):
    names = ["config.json", "model.safetensors", "README.md", "onnx/config.json", "onnx/chat_template.jinja"]
    listing = {"format_version": 1, "files": {name: {"size": 0, "blob_id": OLD} for name in names}}
    (trees := snapshots.parent / "trees").mkdir()
    (trees / f"{NEW}.json").write_text(json.dumps(listing))
    assert find("acme/tiny") == snapshots / NEW


def test_a_download_takes_the_templates_and_configs_but_no_other_format(snapshots, monkeypatch):
    wanted = ["model.safetensors", "generation_config.json", "tekken.json", "additional_chat_templates/tool_use.jinja"]
    others = ["original/params.json", "original/tokenizer.model", "model_fp8/model.safetensors", "pytorch_model.bin"]
    fetched = []

    def download(name, revision, **patterns):
        fetched.extend(filter_repo_objects(wanted + others, **patterns))
        return snapshots / NEW

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    find_model("acme/tiny")
    assert fetched == wanted


def test_a_folder_has_no_revisions(snapshots):
    assert find_model(str(snapshots / NEW), "v1") == snapshots / NEW
