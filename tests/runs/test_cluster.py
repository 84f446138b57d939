import contextlib
import logging
import os
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphtap as gt
from graphtap.engines import Runtime
from graphtap.engines.onnxruntime.providers import CPU, CUDA
from graphtap.formats.onnx import writing
from graphtap.runs import cluster, portable
from harness.onnx_models import run_plain
from tests.runs.helpers import CNN, X, Y, batches, column, files_in, log_softmax, photos, stop_at

distributed = pytest.importorskip("distributed")
DATA = gt.dataset(X, labels=Y, batch_size=2)


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        ) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client


def test_a_worker_killed_in_mid_run_changes_nothing(cnn, client):
    photos(40)
    data, tap = gt.dataset("photos", batch_size=2), cnn.tap("block*", grad=gt.CrossEntropy())
    victim, seen = min(client.run(os.getpid).values()), []

    def kill(batch):
        if batch.index == 3:
            psutil.Process(victim).kill()

    callbacks = [kill, seen.append, gt.callbacks.SaveMetrics("m.csv")]
    tap.run(data, out="spread", scheduler=client, callbacks=callbacks)
    alone = batches(tap, data, out="alone")
    assert files_in("spread") == files_in("alone")
    assert column("id") == list(data.ids)
    for ours, theirs in zip(seen, alone, strict=True):
        assert_array_equal(ours.inputs["image"], theirs.inputs["image"])
        assert_array_equal(*(b.backward_input["block.conv2"].get_value() for b in (ours, theirs)))
    client.wait_for_workers(2)
    assert victim not in client.run(os.getpid).values()


def test_a_callback_is_sent_only_what_it_needs(tap, client):
    seen = []

    def callback(batch):
        seen.append(batch)

    callback.needs = ["labels"]
    run = tap.run(DATA, out="run", scheduler=client.scheduler.address, callbacks=callback)
    assert_array_equal(np.concatenate([batch.labels for batch in seen]), Y)
    assert all(not (b.values or b.inputs or b.outputs) and b.predictions is None for b in seen)
    assert_array_equal(run.values["image"], X)


@pytest.mark.parametrize("grad", [None, gt.CrossEntropy()])
def test_a_callback_that_needs_the_loss_gets_it(grad, cnn, client):
    seen = []
    callback = SimpleNamespace(needs="loss", on_batch=lambda batch: seen.extend(batch.loss))
    cnn.tap("block", grad=grad).run(DATA, scheduler=client, callbacks=callback)
    expected = -log_softmax(run_plain(CNN, {"image": X})["logits"])[range(len(X)), Y]
    assert_allclose(seen, expected, atol=1e-5)


def test_workers_keep_the_limit_on_memory(cnn, client):
    first, *_ = batches(cnn.tap(max_memory="100kB"), DATA, scheduler=client)
    assert any("passes" in note for note in first.notes)


def test_a_model_in_memory_and_an_iterable_stop_and_resume(client):
    tap = gt.load(onnx.load(CNN)).tap("fc", patch={"relu1": gt.ZeroChannels([0])})
    data = [(X[start : start + 2], Y[start : start + 2]) for start in range(0, 11, 2)]
    assert len(tap.run(data, out="run", scheduler=client, callbacks=stop_at(1))) == 4
    assert [b.index for b in batches(tap, data, out="run", scheduler=client)] == [2, 3, 4, 5]
    tap.run(data, out="alone")
    assert files_in("run") == files_in("alone")


def test_a_workers_errors_reach_the_client(client):
    paths, _ = photos()
    Path(paths[4]).write_text("junk")
    Path("model.onnx").write_bytes(CNN.read_bytes())
    tap, data = gt.load("model.onnx").tap("fc"), gt.dataset("photos", batch_size=2)
    with pytest.raises(gt.InputError, match=paths[4]):
        tap.run(data, out="run", scheduler=client)
    assert len(gt.open("run")) == 4
    assert tap.run(data, out="run", scheduler=client, skip_bad=True).skipped[0][0] == paths[4]
    os.remove("model.onnx")
    with pytest.raises(gt.ModelError, match="same paths"):
        tap.run(X, scheduler=client)


SCRIPT = """
import signal, numpy as np, psutil, graphtap as gt

def listening(batch):
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    print({{c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"}})

def double(x):
    assert signal.getsignal(signal.SIGINT) == signal.SIG_IGN or psutil.Process().pid == client
    return x * 2

client = psutil.Process().pid
signal.signal(signal.SIGINT, signal.default_int_handler)
data = gt.dataset(np.ones((2, 3, 32, 32)), preprocess=double)
run = gt.load({model!r}).tap("image").run(data, out="run", workers=1, callbacks=listening)
print(run.values["image"][:].mean())
"""


def test_local_workers_listen_only_here_ignore_ctrl_c_and_need_no_guard_in_the_script():
    Path("script.py").write_text(SCRIPT.format(model=str(CNN)))
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.stdout.split() == ["{'127.0.0.1'}", "2.0"], done.stderr


def test_workers_on_one_machine_take_one_gpu_each(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    name = uuid.uuid4().hex
    with contextlib.ExitStack() as first, contextlib.ExitStack() as rest:

        def device(held):
            return cluster.placed(Runtime(device="cuda"), name, held).device

        assert [device(first), device(rest)] == ["cuda:0", "cuda:1"]
        first.close()
        assert [device(rest), device(rest)] == ["cuda:0", "cuda:0"]
        for asked in ("cpu", "cuda:3", "webgpu"):
            assert cluster.placed(Runtime(device=asked), name, rest).device == asked


def test_workers_take_a_device_that_the_client_does_not_use(client):
    dask = pytest.importorskip("dask")
    tap = gt.load(CNN).tap("logits")
    environment = dask.config.collect_env({"DASK_GRAPHTAP__WORKER_DEVICE": "cuda:99"})
    with dask.config.set(environment), pytest.raises(gt.DeviceError, match=r"CUDA|cuda:99"):
        tap.run(DATA, out="run", scheduler=client)
    with dask.config.set({"graphtap.worker-device": "cpu"}):
        run = tap.run(DATA, out="run", scheduler=client)
    assert_allclose(run.values["logits"], run_plain(CNN, {"image": X})["logits"], atol=1e-5)


@pytest.mark.parametrize(
    ("device", "build", "gpus", "noted"),
    [
        ("cpu", CUDA, "0", True),
        ("cpu", CUDA, "", False),
        ("cpu", CPU, "0", False),
        ("cuda", CUDA, "0", False),
    ],
)
def test_a_worker_notes_a_gpu_that_it_leaves_idle(monkeypatch, device, build, gpus, noted):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [build, CPU])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    assert bool(cluster.idle_gpu_notes(Runtime(device=device))) == noted


def test_a_model_too_large_for_a_message_reaches_the_workers(client, monkeypatch):
    monkeypatch.setattr(writing, "INLINE_LIMIT", 0)
    monkeypatch.setattr(portable, "_from_bytes", None)
    run = gt.load(onnx.load(CNN)).tap("logits").run(DATA, out="run", scheduler=client)
    assert_allclose(run.values["logits"], run_plain(CNN, {"image": X})["logits"], atol=1e-5)
    assert sorted(os.listdir("run")) == ["manifest.json", "shards"]
