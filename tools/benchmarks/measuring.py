"""Times functions and whole commands."""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
GRAPHTAP = [sys.executable, "-m", "graphtap"]
# A process inherits its parent's peak memory, so a small one starts each command.
_LAUNCHER = (
    "import os, subprocess, sys, time; start = time.perf_counter();"
    "_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=-3).pid, 0);"
    "print(time.perf_counter() - start, usage.ru_maxrss * 1024); sys.exit(bool(status))"
)


def hardware() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    import onnxruntime

    return (
        f"{cpu[1] if cpu else 'CPU'}, {len(os.sched_getaffinity(0))} cores; "
        f"onnxruntime {onnxruntime.__version__}, torch {version('torch')}"
    )


def interleaved(runs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median seconds of each, after a round that warms them up."""
    times = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            # Idle threads of the one before spin for a while.
            time.sleep(0.1)
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def whole(
    commands: dict[str, list], rounds: int = 1, writes: dict[str, Path] | None = None
) -> dict[str, tuple[float, float]]:
    """The median seconds and peak bytes of each command. What it `writes` is new each time."""
    found = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            if writes:
                writes[name].unlink(missing_ok=True)
                os.sync()
            launch = [sys.executable, "-S", "-c", _LAUNCHER, *command]
            text = subprocess.run(launch, check=True, stdout=subprocess.PIPE).stdout
            found[name].append([float(word) for word in text.split()])
    return {name: tuple(np.median(rows, 0)) for name, rows in found.items()}


def check_same(what: str, found: list, expected: list, tolerance: float) -> None:
    worst = max(
        np.linalg.norm(np.float64(a) - np.float64(b)) / max(np.linalg.norm(np.float64(b)), 1e-30)
        for a, b in zip(found, expected, strict=True)
    )
    print(f"  {what}: {len(found)} tensors agree to {worst:.1e}")
    if not worst <= tolerance:
        sys.exit(f"{what} differ by more than {tolerance}")
