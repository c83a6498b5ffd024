import errno
import json
import shutil

import pytest

import depthc
from depthc.errors import ArtifactError
from depthc.runtime import folders


@pytest.fixture
def saved(gated, tmp_path):
    gated.save(tmp_path / "fast")
    return tmp_path / "fast"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_holds_the_documented_files(saved):
    assert set(contents(saved)) >= {
        *("model.onnx", "model.onnx.data", "manifest.json", "policy.safetensors"),
        *("config.json", "tokenizer.json", "report.json", "report.html"),
    }


def test_damage_to_any_file_is_named(saved):
    for name, whole in contents(saved).items():
        middle = len(whole) // 2
        changed = whole[:middle] + b"\x07" + whole[middle + 1 :]
        for damaged in (whole[:middle], changed):
            (saved / name).write_bytes(damaged)
            with pytest.raises(ArtifactError, match=f"{name} is damaged"):
                depthc.load(saved)
        (saved / name).unlink()
        with pytest.raises(ArtifactError, match=name):
            depthc.load(saved)
        (saved / name).write_bytes(whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"depthc_format": 99}, "format 99.*Upgrade"), ({"plan": []}, "checksum does not match")],
)
def test_a_newer_or_edited_manifest_is_refused(saved, change, message):
    manifest = saved / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(ArtifactError, match=message):
        depthc.load(saved)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_an_artifact_may_be_replaced_even_by_itself(saved, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(folders, "_exchange", lambda *_: False)
    before, inode = contents(saved), saved.stat().st_ino
    depthc.load(saved).save(saved)
    assert contents(saved) == before
    assert saved.stat().st_ino != inode
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_another_folder_is_never_replaced(gated, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ArtifactError, match="Will not replace"):
        gated.save(tmp_path)
    with pytest.raises(ArtifactError, match="is a file"):
        gated.save(tmp_path / name)
    assert contents(tmp_path) == {name: b"{}"}


def test_a_file_added_to_an_artifact_is_not_lost(gated, saved):
    (saved / "notes.txt").write_text("mine")
    with pytest.raises(ArtifactError, match=r"notes\.txt"):
        gated.save(saved)
    assert (saved / "notes.txt").read_text() == "mine"


def test_a_full_disk_leaves_the_old_artifact_whole(gated, saved, monkeypatch):
    before, copy = contents(saved), shutil.copyfile

    def fill_up(source, destination):
        if source.name == "report.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        copy(source, destination)

    monkeypatch.setattr(shutil, "copyfile", fill_up)
    with pytest.raises(ArtifactError, match="No space left"):
        gated.save(saved)
    assert contents(saved) == before
    assert list(saved.parent.iterdir()) == [saved]
