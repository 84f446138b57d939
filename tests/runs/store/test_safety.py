"""A store among its user's files, after damage, and beside other jobs."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import graphtap as gt
from graphtap.callbacks import SaveMetrics
from harness.onnx_models import parse, randn
from tests.runs.helpers import column, files_in

W, X = randn(3, 3), randn(8, 3, seed=1)
DATA = gt.dataset(X, labels=np.arange(8) % 3, batch_size=2)


@pytest.fixture(scope="module")
def tap():
    model = parse("g (float[N,3] x) => (float[N,3] y) { y = MatMul(x, w) }", weights={"w": W})
    return gt.load(model).tap(["x", "w"])


def test_a_store_deletes_only_what_it_wrote(tap):
    names = [".pending/todo.txt", ".pending/0-of-1/mine", ".pending/a-of-b.lock", "shards/1.txt"]
    for name in names:
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text("mine")
    for overwrite in (False, True):
        assert tap.run(DATA, out="run", overwrite=overwrite).complete
    assert [files_in("run")[name] for name in names] == [b"mine"] * 4


def test_what_a_killed_job_left_is_removed_at_the_end(tap):
    Path("run/.pending/1-of-2", "a" * 32).mkdir(parents=True)
    Path("run/.pending/1-of-2.lock").touch()
    tap.run(DATA, out="run")
    assert sorted(os.listdir("run")) == ["manifest.json", "shards"]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "name", ["shards/00000000.safetensors", "shards/constants.safetensors", "manifest.json"]
)
def test_a_users_file_with_the_name_of_a_stores_is_kept(tap, name, overwrite):
    Path("run/shards").mkdir(parents=True)
    save_file({"mine": X}, f"run/{name}")
    before = files_in("run")
    with pytest.raises(gt.InputError):
        tap.run(DATA, out="run", overwrite=overwrite)
    assert files_in("run") == before


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 40)])
def test_resuming_makes_lost_constants_again(tap, damage):
    tap.run(DATA, out="run")
    before = files_in("run")
    damage(Path("run/shards/constants.safetensors"))
    assert_array_equal(tap.run(DATA, out="run").values["w"], W)
    assert files_in("run") == before


@pytest.mark.parametrize("kept", [0, 100])
def test_overwrite_gets_past_a_manifest_that_was_cut_short(tap, kept):
    tap.run(DATA, out="run")
    os.truncate("run/manifest.json", kept)
    with pytest.raises(gt.InputError, match="--overwrite"):
        tap.run(DATA, out="run")
    assert_array_equal(tap.run(X[:3], out="run", overwrite=True).values["x"], X[:3])


def test_a_shard_under_another_number_is_damaged_and_is_made_again(tap):
    tap.run(DATA, out="run")
    shutil.copy("run/shards/00000000.safetensors", "run/shards/00000001.safetensors")
    with pytest.raises(gt.InputError, match=r"00000001\.safetensors is missing or damaged"):
        len(gt.open("run"))
    assert_array_equal(tap.run(DATA, out="run").values["x"], X)


def test_a_store_does_not_replace_its_own_input(tap):
    tap.run(DATA, out="run")
    save_file({"x": X}, shard := "run/shards/00000000.safetensors")
    with pytest.raises(gt.InputError, match="a file that is read"):
        tap.run(shard, out="run", overwrite=True)


@pytest.mark.parametrize("out", ["run", None])
@pytest.mark.parametrize(("first", "second"), [("1/2", None), (None, "1/2"), ("1/2", "1/3")])
def test_jobs_with_batches_in_common_do_not_run_at_once(tap, out, first, second):
    def other_job(batch):
        with pytest.raises(gt.InputError, match="another process"):
            tap.run(DATA, out=out, shard=second, callbacks=SaveMetrics("m.csv"))

    tap.run(DATA, out=out, shard=first, callbacks=[SaveMetrics("m.csv"), other_job])
    tap.run(DATA, out=out, callbacks=SaveMetrics("m.csv"))
    assert sorted(map(int, column("id"))) == list(range(8))


def test_jobs_with_no_batch_in_common_run_at_once(tap):
    def other_job(batch):
        for shard in ("0/4", "2/4"):
            tap.run(DATA, out="run", shard=shard, callbacks=SaveMetrics("m.csv"))

    assert tap.run(DATA, out="run", shard="1/2", callbacks=[SaveMetrics("m.csv"), other_job])
    assert sorted(map(int, column("id"))) == list(range(8))
