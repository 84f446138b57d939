"""Looking at every tensor of MiniLM, at 8×128 tokens, beside a plain session."""

from __future__ import annotations

import sys
import tempfile
from argparse import Namespace

import numpy as np

import graphtap as gt
from tools.benchmarks.commands import PLAIN, show
from tools.benchmarks.measuring import GRAPHTAP, check_same, interleaved, whole
from tools.benchmarks.networks import minilm_file, tokens

OBJECTIVE = "last_hidden_state[:, :, 0]"


def table(arguments: Namespace) -> None:
    """`graphtap extract` on MiniLM, beside a script that opens and runs it."""
    with tempfile.NamedTemporaryFile(suffix=".npz") as x:
        np.savez(x.name, **tokens())
        commands = {
            "plain script": [sys.executable, "-c", PLAIN, minilm_file(), x.name],
            "graphtap extract": [*GRAPHTAP, "extract", minilm_file(), "-i", x.name],
        }
        show(whole(commands, arguments.rounds))


def pooled(arguments: Namespace) -> None:
    """Every tensor of MiniLM reduced: compiling, and a run without and with padding."""
    import onnxruntime

    path = minilm_file()
    # A model keeps its last taps, so each round needs its own.
    models = [gt.load(path) for _ in range(arguments.rounds + 1)]
    opening = {
        "plain": lambda: onnxruntime.InferenceSession(path),
        "compiling stats": lambda: models.pop().tap(reduce="stats"),
    }
    _show_ratios(interleaved(opening, arguments.rounds))
    model, plain = gt.load(path), onnxruntime.InferenceSession(path)
    stats, means = model.tap(reduce="stats"), model.tap(reduce="mean", grad=OBJECTIVE)
    for step in (0, 9):
        feeds, lengths = tokens(), 128 - step * np.arange(8)
        feeds["attention_mask"] = np.int64(np.arange(128) < lengths[:, None])
        (hidden,) = plain.run(None, feeds)
        expected = [x[:length].std(0) for x, length in zip(hidden, lengths, strict=True)]
        found = stats(feeds).values["last_hidden_state"][..., 1]
        check_same(f"texts of {lengths[-1]} to 128 tokens", list(found), expected, 1e-4)
        runs = {
            "plain": lambda feeds=feeds: plain.run(None, feeds),
            "stats": lambda feeds=feeds: stats(feeds),
            "means with gradients": lambda feeds=feeds: means(feeds),
        }
        _show_ratios(interleaved(runs, arguments.rounds))


def _show_ratios(times: dict[str, float]) -> None:
    for name, seconds in times.items():
        print(f"    {name:24}{seconds * 1000:7.0f} ms  {seconds / times['plain']:5.2f}× plain")
