"""Taps in forked children, and in threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_allclose

from harness.onnx_models import run_plain
from tests.runs.helpers import CNN, X

SCRIPT = """
import gc, os, signal, sys, threading
import numpy as np
import graphtap as gt
from graphtap.engines import Runtime

model = gt.Model(gt.load(sys.argv[1]).source, Runtime(threads=4))
x, stop = np.ones((16, 3, 32, 32), "f"), threading.Event()
taps = [model.tap(), model.tap(max_memory="500kB")]
expected = taps[0](x).values["logits"]

def keep_running():
    while not stop.is_set():
        [tap(x) for tap in taps]

threading.Thread(target=keep_running).start()
statuses = []
for action in ("drop", "exit", "use"):
    if not (child := os.fork()):
        signal.alarm(60)
        for tap in taps if action == "use" else ():
            np.testing.assert_allclose(tap(x).values["logits"], expected, atol=1e-5)
        if action != "exit":
            taps.clear()
            gc.collect()
        sys.exit(0)
    statuses.append(os.waitpid(child, 0)[1])
stop.set()
print(statuses)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_drop_keep_or_use_its_parents_taps():
    environment = {**os.environ, "PYTHONPATH": str(CNN.parents[1])}
    environment.pop("ORT_DISABLE_TELEMETRY", None)
    command = [sys.executable, "-c", SCRIPT, CNN]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.stdout == "[0, 0, 0]\n", done.stderr


def test_threads_share_a_tap_with_a_memory_budget(cnn):
    tap, expected = cnn.tap(max_memory="400kB"), run_plain(CNN, {"image": X})["logits"]
    counts = [1, 11, 1, 1, 8, 1] * 3
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda count: tap(X[:count]), counts, timeout=120))
    assert {any("passes" in note for note in result.notes) for result in results} == {False, True}
    for count, result in zip(counts, results, strict=True):
        assert_allclose(result.values["logits"], expected[:count], atol=1e-5)
