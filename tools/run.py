"""Runs graphtap or its checks from a fresh checkout. It needs only Python 3.11 to 3.13.

    python tools/run.py graphtap ARGS...   the command
    python tools/run.py test [ARGS...]     the tests; ARGS go to pytest
    python tools/run.py floors [ARGS...]   the core tests, on the oldest versions that we allow
    python tools/run.py lint               ruff, mypy and the import contract

Each sets up a virtual environment in the checkout, and again whenever setup.cfg changes.
"""

from __future__ import annotations

import configparser
import hashlib
import os
import platform
import re
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PARALLEL = ["-q", "-n", "auto", "--maxprocesses", "4"]
OPENVINO = "onnxruntime-openvino==1.24.1"
OPENVINO_PLUGIN = "onnxruntime-ep-openvino==1.8.1"
# The packages that `floors` holds at their lower bounds, and the tests that it runs.
AT_FLOOR = ("ml_dtypes", "onnx", "onnx-ir", "onnxruntime", "safetensors")
CORE_TESTS = [
    "tests/autodiff/test_elementwise.py",
    "tests/autodiff/test_linear.py",
    "tests/autodiff/test_movement.py",
    "tests/autodiff/test_reductions.py",
    "tests/autodiff/test_walk.py",
    "tests/cli/test_extract.py",
    "tests/cli/test_quantize.py",
    "tests/compiler/expressions/test_functions.py",
    "tests/compiler/expressions/test_using.py",
    "tests/engines/onnxruntime/test_devices.py",
    "tests/engines/onnxruntime/test_library.py",
    "tests/engines/onnxruntime/test_output_buffers.py",
    "tests/engines/onnxruntime/test_staged.py",
    "tests/formats/onnx",
    "tests/formats/test_files.py",
    "tests/formats/test_result_file.py",
    "tests/graph/rewrites/test_expose.py",
    "tests/graph/rewrites/test_patch.py",
    "tests/graph/rewrites/test_reduce.py",
    "tests/released",
    "tests/runs/store",
    "tests/test_handling.py",
    "tests/test_tap.py",
    "tests/test_views.py",
]


def environment(name: str, *commands: list[str]) -> Path:
    """The folder of programs of an environment in which each command of pip has been run."""
    folder = ROOT / name
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    recipe = hashlib.sha256((ROOT / "setup.cfg").read_bytes() + repr(commands).encode())
    done = folder / f"installed-{recipe.hexdigest()[:12]}"
    if not done.exists():
        print(f"Setting up {folder} ...", file=sys.stderr)
        if not programs.exists():
            venv.create(folder, with_pip=True, symlinks=os.name != "nt")
        for arguments in commands:
            run(programs / "python", "-m", "pip", "--quiet", *arguments, stdout=sys.stderr)
        done.touch()
    return programs


def run(*command: str | Path, cwd: Path | None = ROOT, **options: object) -> None:
    status = subprocess.run(command, cwd=cwd, check=False, **options).returncode
    if status:
        sys.exit(status)


def graphtap(arguments: list[str]) -> None:
    run(
        environment(".venv", ["install", "-e", "."]) / "python",
        "-m",
        "graphtap",
        *arguments,
        cwd=None,
    )


def test(arguments: list[str]) -> None:
    python = environment(".venv", ["install", "-e", ".[test]"]) / "python"
    run(python, "-m", "pytest", *(arguments or PARALLEL))
    if arguments:
        return
    floors([])
    _test_keras(python, "torch")
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        print("MXNet, OpenVINO and tensorflow-cpu have no wheels here, so they were skipped.")
        return
    _test_mxnet()
    # TensorFlow would downgrade h5py, and Keras and transformers would import it in every test.
    install = ["install", "--no-compile", "-e", ".", "tensorflow-cpu", "pytest", "pytest-xdist"]
    _test_keras(environment(".venv-tensorflow", install) / "python", "tensorflow")
    _test_openvino()
    _test_openvino_plugin(python)


def floors(arguments: list[str]) -> None:
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg", encoding="utf-8")
    lowest = dict(re.findall(r"(\S+)>=([\d.]+)", setup["options"]["install_requires"]))
    pins = [f"{name}=={lowest[name]}" for name in AT_FLOOR]
    install = ["install", "-e", ".", *pins, "pytest", "pytest-xdist", "hypothesis"]
    python = environment(".venv-floors", install) / "python"
    run(python, "-m", "pytest", *(arguments or [*PARALLEL, "-rfEs", *CORE_TESTS]))


def _test_keras(python: Path, backend: str) -> None:
    """The Keras callback on one more back end. The main run has tested it on JAX."""
    chosen = {**os.environ, "KERAS_BACKEND": backend}
    run(python, "-m", "pytest", *PARALLEL, "tests/with_keras", env=chosen)


def _test_openvino() -> None:
    """OpenVINO's own build of the runtime takes any x86 CPU, and its plug-in only Intel's."""
    python = (
        environment(
            ".venv-openvino",
            ["install", "-e", ".", "pytest", "pytest-xdist"],
            ["uninstall", "--yes", "onnxruntime"],
            ["install", "--force-reinstall", "--no-deps", OPENVINO],
        )
        / "python"
    )
    required = {**os.environ, "GRAPHTAP_TEST_DEVICES": "openvino"}
    run(python, "-m", "pytest", *PARALLEL, "-m", "openvino", "tests/devices", env=required)


def _test_openvino_plugin(python: Path) -> None:
    """It lies outside the environment, so that the other tests are the same on every CPU."""
    if "GenuineIntel" not in Path("/proc/cpuinfo").read_text(encoding="utf-8"):
        print("OpenVINO's plug-in offers no device on this CPU, so its tests were skipped.")
        return
    folder = ROOT / "build" / OPENVINO_PLUGIN.replace("==", "-")
    if not folder.exists():
        run(python, "-m", "pip", "--quiet", "install", "--no-deps", "-t", folder, OPENVINO_PLUGIN)
    found = {**os.environ, "GRAPHTAP_TEST_DEVICES": "openvino", "PYTHONPATH": str(folder)}
    files = ["tests/devices/test_adapting.py", "tests/devices/test_taps.py"]
    run(python, "-m", "pytest", *PARALLEL, "-m", "openvino", *files, env=found)


def _test_mxnet() -> None:
    # MXNet needs NumPy 1, which has no wheels for Python 3.13.
    if sys.version_info < (3, 13):
        installs = [["install", "-e", ".[mxnet]", "pytest", "pytest-xdist", "hypothesis"]]
    else:
        installs = [
            ["install", "-e", ".", "pytest", "pytest-xdist", "hypothesis"],
            ["install", "--no-deps", "mxnet==1.9.1"],
            ["install", "requests"],
        ]
    python = environment(".venv-mxnet", *installs) / "python"
    run(python, "-m", "pytest", *PARALLEL, "tests/with_mxnet")


def lint(arguments: list[str]) -> None:
    programs = environment(".venv", ["install", "-e", ".[test,lint]"])
    run(programs / "ruff", "check", ".")
    run(programs / "ruff", "format", "--check", ".")
    run(programs / "mypy")
    run(programs / "lint-imports")


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (graphtap, test, floors, lint)}
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        sys.exit("graphtap needs Python 3.11 or newer.")
    if len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    tasks[sys.argv[1]](sys.argv[2:])
