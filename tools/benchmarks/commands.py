"""Whole commands, from start to exit."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np

import graphtap as gt
from tools.benchmarks.measuring import GRAPHTAP, ROOT, check_same, whole
from tools.benchmarks.networks import images, minilm_file, resnet_file, tokens

PLAIN = (
    "import sys, numpy as np, onnxruntime as ort;"
    "ort.InferenceSession(sys.argv[1]).run(None, dict(np.load(sys.argv[2])))"
)


def _polygraphy() -> str:
    beside = shutil.which("polygraphy", path=Path(sys.executable).parent)
    return beside or shutil.which("polygraphy") or sys.exit("Run `pip install polygraphy`.")


def show(found: dict[str, tuple[float, float]]) -> None:
    base, *_ = found.values()
    for name, (seconds, peak) in found.items():
        shares = f"{seconds / base[0]:5.2f}× the time, {peak / base[1]:4.2f}× the memory"
        print(f"    {name:24}{seconds:7.2f} s {peak / 1e6:6.0f} MB  {shares}")


def save(arguments: Namespace) -> None:
    """Saving every tensor of MiniLM, 8×128 tokens."""
    peer = [_polygraphy(), "run", minilm_file(), "--onnxrt", "--onnx-outputs", "mark", "all"]
    from polygraphy.comparator import RunResults
    from polygraphy.json import save_json

    with tempfile.TemporaryDirectory() as name:
        files = "x.npz", "y.safetensors", "x.json", "y.json"
        x, ours, given, theirs = (Path(name, file) for file in files)
        np.savez(x, **tokens())
        save_json([tokens()], given)
        commands = {
            "Polygraphy": [*peer, "--load-inputs", given, "--save-outputs", theirs],
            "graphtap": [*GRAPHTAP, "extract", minilm_file(), "-i", x, "-o", ours],
        }
        show(whole(commands, min(arguments.rounds, 5), {"Polygraphy": theirs, "graphtap": ours}))
        expected, found = RunResults.load(theirs)[0][1][0], gt.open(ours).values
        check_same("files", [found[name] for name in expected], list(expected.values()), 1e-4)


def help_time(arguments: Namespace) -> None:
    """`--help`."""
    commands = {"Polygraphy": [_polygraphy(), "--help"], "graphtap": [*GRAPHTAP, "--help"]}
    show(whole(commands, arguments.rounds))


def mxnet(arguments: Namespace) -> None:
    """MXNet ResNet-18, every value and gradient, on both engines."""
    python = ROOT / ".venv-mxnet" / "bin" / "python"
    if not python.exists():
        sys.exit("Run `python tools/run.py test` once, which installs MXNet.")
    subprocess.run([python, "-m", "tools.benchmarks.mxnet_engines"], cwd=ROOT, check=True)


def reduced_memory(arguments: Namespace) -> None:
    """Peak memory of a forward tap of every tensor, reduced."""
    for path, feeds in ((resnet_file(), images(32)), (minilm_file(), tokens())):
        with tempfile.NamedTemporaryFile(suffix=".npz") as x:
            np.savez(x.name, **feeds)
            extract = [*GRAPHTAP, "extract", path, "-i", x.name, "--reduce"]
            commands = {"plain session": [sys.executable, "-c", PLAIN, path, x.name]}
            print(f"  {path.name}, {next(iter(feeds.values())).shape}")
            show(whole(commands | {how: [*extract, how] for how in ("mean", "max", "stats")}))


def split_memory(arguments: Namespace) -> None:
    """Saving every tensor of ResNet-50, batch 16, with and without `--max-memory`."""
    with tempfile.TemporaryDirectory() as name:
        a, b = Path(name, "a.safetensors"), Path(name, "b.safetensors")
        extract = [*GRAPHTAP, "extract", resnet_file(), "--dim", "batch=16"]
        split = [*extract, "--max-memory", "300MB", "-o", b]
        show(whole({"one pass": [*extract, "-o", a], "--max-memory 300MB": split}))
        check_same("files", *(list(gt.open(path).values.values()) for path in (a, b)), 1e-5)
