"""Replacing files, and telling when two paths are one file."""

import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors import safe_open

import graphtap as gt
from graphtap.formats import array_file
from graphtap.formats.files import atomic, check_distinct
from graphtap.formats.onnx import writing
from tests.runs.helpers import CNN, X


def write(path, text="new"):
    with atomic(Path(path)) as partial:
        partial.write_text(text)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444, 0o755])
def test_replacing_keeps_the_mode_and_writes_through_a_link(mode):
    os.mkdir("elsewhere")
    write("elsewhere/real", "old")
    os.chmod("elsewhere/real", mode)
    os.symlink("elsewhere/real", "link")
    write("link")
    assert Path("link").is_symlink() and Path("elsewhere/real").read_text() == "new"
    assert stat.S_IMODE(os.stat("link").st_mode) == mode
    assert os.listdir("elsewhere") == ["real"]


def test_a_pipe_and_a_loop_of_links_are_not_replaced():
    os.mkfifo("pipe")
    os.symlink("loop", "loop")
    for name in ("pipe", "loop"):
        with pytest.raises(gt.InputError, match="not a regular file"):
            write(name)
    assert Path("pipe").is_fifo() and Path("loop").is_symlink()


def test_the_folder_is_synced_after_each_rename(tap, monkeypatch):
    synced, fsync = [], os.fsync

    def spy(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            synced.append(sorted(os.listdir(descriptor)))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", spy)
    tap(X).save("a.npz")
    tap.run(gt.dataset(X, batch_size=6), out="run")
    assert ["a.npz"] in synced and [".pending", "manifest.json"] in synced
    assert ["00000000.safetensors", "00000001.safetensors"] in synced


@pytest.mark.parametrize("other", ["./a", "folder/../a", "link", "hard", "here/a"])
def test_one_file_is_known_by_any_of_its_names(other):
    os.mkdir("folder")
    os.symlink("a", "link")
    os.symlink(".", "here")
    if other != "hard":
        with pytest.raises(gt.InputError, match="two outputs"):
            check_distinct([Path("a"), Path(other)])
    write("a")
    os.link("a", "hard")
    with pytest.raises(gt.InputError, match="a file that is read"):
        check_distinct([Path(other)], ["a"])


def test_a_large_models_weights_do_not_replace_those_that_it_reads(monkeypatch):
    monkeypatch.setattr(writing, "INLINE_LIMIT", 0)
    gt.load(CNN).save("first.onnx")
    os.rename("first.onnx", "moved.onnx")
    before, model = Path("first.onnx.data").read_bytes(), gt.load("moved.onnx")
    for save in (model.save, model.tap("relu1", outputs=False).save):
        with pytest.raises(gt.InputError, match=r"first\.onnx\.data would overwrite"):
            save("first.onnx")
    assert Path("first.onnx.data").read_bytes() == before


def test_a_header_past_the_limit_of_safetensors_becomes_a_tensor():
    header, path = {"ids": "x" * 100_000_000}, Path("a.safetensors")
    array_file.write({"graphtap.json": X}, path, header, sync=False)
    with safe_open(path, "numpy") as file:
        assert_array_equal(file.get_tensor("graphtap.json"), X)
        assert json.loads(file.get_tensor(file.metadata()["graphtap_tensor"]).tobytes()) == header
    arrays, found = array_file.read(path)
    assert (list(arrays), found) == (["graphtap.json"], header)


def test_an_earlier_releases_long_header_still_opens():
    table = json.dumps({"__metadata__": {"graphtap": "[1]"}}).encode().ljust(100_000_008)
    Path("a.safetensors").write_bytes(len(table).to_bytes(8, "little") + table)
    assert array_file.read(Path("a.safetensors")) == ({}, [1])


def test_too_many_names_for_safetensors_are_refused(monkeypatch):
    monkeypatch.setattr(array_file, "LONGEST_WRITTEN_TABLE", 1000)
    with pytest.raises(gt.InputError, match=r"write a \.npz"):
        array_file.write({str(n): np.zeros(1) for n in range(50)}, Path("a.safetensors"), {})
    assert not os.listdir()
