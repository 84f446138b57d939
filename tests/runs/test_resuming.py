import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import graphtap as gt
from graphtap.runs import loop
from graphtap.runs.worker import Worker
from tests.runs.helpers import (
    CNN,
    X,
    Y,
    batches,
    column,
    fail_at,
    files_in,
    photos,
    save_image,
    stop_at,
)

DATA = gt.dataset(X, labels=Y, batch_size=3)
SOURCES = {
    "arrays": lambda: DATA,
    "files": lambda: gt.dataset("photos", batch_size=2),
    "iterable": lambda: (X[start : start + 3] for start in range(0, 11, 3)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_an_interrupted_run_resumes_to_the_same_bytes(tap, source):
    photos(8)
    data = SOURCES[source]
    tap.run(data(), out="whole")
    assert not tap.run(data(), out="run", callbacks=stop_at(0)).complete
    with pytest.raises(KeyboardInterrupt):
        tap.run(data(), out="run", callbacks=fail_at(2))
    assert "unfinished: 2" in gt.open("run").notes[-1]
    assert [batch.index for batch in batches(tap, data(), out="run")] == [2, 3]
    assert batches(tap, data(), out="run") == []
    assert files_in("run") == files_in("whole")


@pytest.mark.parametrize("source", SOURCES)
def test_two_batches_in_flight_as_on_a_gpu_change_nothing(tap, source, monkeypatch):
    photos(8)
    data, plain, overtaken = SOURCES[source], Worker.run, threading.Event()
    tap.run(data(), out="whole")

    def second_ends_last(worker, samples, identity):
        assert samples.index != 1 or overtaken.wait(60)
        done = plain(worker, samples, identity)
        if samples.index == 2:
            overtaken.set()
        return done

    monkeypatch.setattr(loop, "_overlaps", lambda runtime: True)
    monkeypatch.setattr(Worker, "run", second_ends_last)
    seen = []
    stopped = tap.run(data(), out="run", callbacks=[seen.append, stop_at(1)])
    assert stopped.ids == seen[0].ids + seen[1].ids
    tap.run(data(), out="run", callbacks=seen.append)
    assert [batch.index for batch in seen] == [0, 1, 2, 3]
    assert files_in("run") == files_in("whole")


def test_a_lost_or_damaged_shard_is_made_again(tap):
    tap.run(DATA, out="run")
    whole = files_in("run")
    os.remove("run/shards/00000001.safetensors")
    os.truncate("run/shards/00000003.safetensors", 2000)
    assert [batch.index for batch in batches(tap, DATA, out="run")] == [1, 3]
    assert files_in("run") == whole


KILLED = """
import os, signal, sys
import graphtap as gt
from tests.runs.helpers import CNN, X, Y

def die(batch):
    if batch.index == 2:
        os.kill(os.getpid(), signal.SIGKILL)

tap = gt.load(CNN).tap(["image", "relu1", "logits"])
metrics = gt.callbacks.SaveMetrics(sys.argv[1] + "/m.csv")
tap.run(gt.dataset(X, labels=Y, batch_size=3), out=sys.argv[1] + "/run", callbacks=[metrics, die])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_kill_9_between_a_callback_and_the_store_repeats_nothing(tap, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=CNN.parents[1])
    assert killed.returncode == -signal.SIGKILL
    assert (len(column("id")), len(gt.open("run"))) == (9, 6)
    tap.run(DATA, out="run", callbacks=gt.callbacks.SaveMetrics("m.csv"))
    tap.run(DATA, out="whole", callbacks=gt.callbacks.SaveMetrics("whole.csv"))
    assert files_in("run") == files_in("whole")
    assert Path("m.csv").read_bytes() == Path("whole.csv").read_bytes()


def test_a_full_disk_is_an_error_and_the_run_resumes(tap):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(batch):
        if batch.index == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))

    try:
        with pytest.raises(gt.GraphtapError, match="cannot write"):
            tap.run(DATA, out="run", callbacks=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [batch.index for batch in batches(tap, DATA, out="run")] == [2, 3]
    tap.run(DATA, out="whole")
    assert files_in("run") == files_in("whole")


def test_another_run_is_refused_until_it_is_told_to_overwrite(cnn):
    retrained = onnx.load(CNN)
    bias = retrained.graph.initializer[-1]
    bias.raw_data = bytes(len(bias.raw_data))
    tap, changed = cnn.tap("fc"), X.copy()
    changed[-1, -1, -1, -1] += 1
    tap.run(DATA, out="run", callbacks=stop_at(1))
    Path("run/mine.txt").write_text("kept")
    before = files_in("run")
    others = [
        ("model", gt.load(retrained).tap("fc"), DATA, {}),
        ("plan", cnn.tap("fc", grad="logits"), DATA, {}),
        ("plan", cnn.tap("fc", patch={"relu1": gt.ZeroChannels([1])}), DATA, {}),
        ("data set", tap, gt.dataset(changed, labels=Y, batch_size=3), {}),
        ("data set", tap, gt.dataset(X, labels=Y[::-1], batch_size=3), {}),
        ("batch size", tap, gt.dataset(DATA, batch_size=4), {}),
        ("dtype", tap, DATA, {"dtype": "float16"}),
    ]
    for what, other, data, options in others:
        with pytest.raises(gt.InputError, match=f"another {what}.*--overwrite"):
            other.run(data, out="run", **options)
        assert files_in("run") == before
    with pytest.raises(gt.InputError, match="does not fit"):
        tap.run(X[:, :2], out="run", overwrite=True)
    assert files_in("run") == before
    assert len(tap.run(X[:2], out="run", overwrite=True)) == 2
    assert Path("run/mine.txt").exists()


def test_changed_files_and_preprocessing_are_refused_and_touched_files_are_not(tap):
    paths, _ = photos()
    tap.run("photos", out="run")
    os.utime(paths[0], (0, 0))
    assert batches(tap, "photos", out="run") == []
    with pytest.raises(gt.InputError, match="another preprocessing"):
        tap.run(gt.dataset("photos", preprocess="imagenet"), out="run")
    save_image(paths[1], np.zeros((32, 32, 3)))
    with pytest.raises(gt.InputError, match="files have changed"):
        tap.run("photos", out="run")


@pytest.mark.parametrize("starts", [(3, 0, 6), (0, 6, 3), (0,)])
def test_an_iterable_resumes_only_with_the_same_batches(tap, starts):
    tap.run([X[0:3], X[3:6], X[6:9]], out="run", callbacks=stop_at(1))
    before = files_in("run")
    with pytest.raises(gt.InputError, match="another data set"):
        tap.run([X[start : start + 3] for start in starts], out="run")
    assert files_in("run") == before


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("source", ["arrays", "iterable"])
def test_the_jobs_of_an_array_fill_one_store_and_one_table(tap, first, source):
    data, seen = SOURCES[source], []
    for job in reversed(range(first, first + 3)):
        callbacks = [gt.callbacks.SaveMetrics("m.csv"), seen.append]
        run = tap.run(data(), out="run", shard=f"{job}/3", callbacks=callbacks)
        assert run.complete == (job == first)
    tap.run(data(), out="whole")
    assert files_in("run") == files_in("whole")
    assert sorted(batch.index for batch in seen) == [0, 1, 2, 3]
    assert sorted(map(int, column("id"))) == list(range(11))


def test_two_processes_cannot_do_the_same_job(tap):
    def intrude(batch):
        for overwrite in (False, True):
            with pytest.raises(gt.InputError, match="another process"):
                tap.run(DATA, out="run", overwrite=overwrite)

    assert_array_equal(tap.run(DATA, out="run", callbacks=intrude).values["image"], X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "run", "shard": "5/4"}, "like 3/16"),
        ({"out": "run", "shard": "1/2", "overwrite": True}, "cannot overwrite"),
        ({"out": "run", "dtype": "int8"}, "float16 or float32"),
        ({"out": CNN}, "it is a file"),
        ({"dtype": "float16"}, "for a store"),
        ({"callbacks": [3]}, "a callback is"),
        ({"workers": 0}, "from 1 up"),
    ],
)
def test_bad_options_are_named(tap, options, message):
    with pytest.raises(gt.InputError, match=message):
        tap.run(DATA, **options)
    assert not os.listdir()
