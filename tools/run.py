"""Runs graphtap or its checks from a fresh checkout. It needs only Python 3.11 to 3.13.

    python tools/run.py graphtap ARGS...   the command
    python tools/run.py test [ARGS...]     the tests; ARGS go to pytest
    python tools/run.py lint               ruff, mypy and the import contract

Each sets up a virtual environment in the checkout, and again whenever setup.cfg changes.
"""

from __future__ import annotations

import hashlib
import os
import platform
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def environment(name: str, *installs: list[str]) -> Path:
    """The folder of programs of an environment in which each `pip install` has been run."""
    folder = ROOT / name
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    recipe = hashlib.sha256((ROOT / "setup.cfg").read_bytes() + repr(installs).encode())
    done = folder / f"installed-{recipe.hexdigest()[:12]}"
    if not done.exists():
        print(f"Setting up {folder} ...", file=sys.stderr)
        if not programs.exists():
            venv.create(folder, with_pip=True, symlinks=os.name != "nt")
        for arguments in installs:
            run(
                programs / "python",
                "-m",
                "pip",
                "install",
                "--quiet",
                *arguments,
                stdout=sys.stderr,
            )
        done.touch()
    return programs


def run(*command: str | Path, cwd: Path | None = ROOT, **options: object) -> None:
    status = subprocess.run(command, cwd=cwd, check=False, **options).returncode
    if status:
        sys.exit(status)


def graphtap(arguments: list[str]) -> None:
    run(environment(".venv", ["-e", "."]) / "python", "-m", "graphtap", *arguments, cwd=None)


def test(arguments: list[str]) -> None:
    python = environment(".venv", ["-e", ".[test]"]) / "python"
    run(python, "-m", "pytest", *(arguments or ["-q", "-n", "auto", "--maxprocesses", "4"]))
    if arguments:
        return
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        print("MXNet 1.9.1 has no usable wheel for this platform, so its tests were skipped.")
        return
    # MXNet needs NumPy 1, which has no wheels for Python 3.13.
    if sys.version_info < (3, 13):
        installs = [["-e", ".[mxnet]", "pytest", "pytest-xdist", "hypothesis"]]
    else:
        installs = [
            ["-e", ".", "pytest", "pytest-xdist", "hypothesis"],
            ["--no-deps", "mxnet==1.9.1"],
            ["requests"],
        ]
    python = environment(".venv-mxnet", *installs) / "python"
    run(python, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "4", "tests/with_mxnet")


def lint(arguments: list[str]) -> None:
    programs = environment(".venv", ["-e", ".[test,lint]"])
    run(programs / "ruff", "check", ".")
    run(programs / "ruff", "format", "--check", ".")
    run(programs / "mypy")
    run(programs / "lint-imports")


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (graphtap, test, lint)}
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        sys.exit("graphtap needs Python 3.11 or newer.")
    if len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    tasks[sys.argv[1]](sys.argv[2:])
