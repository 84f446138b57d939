"""Outputs that would cost a file, and failures of the system."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from graphtap.cli import main
from tests.runs.helpers import CNN, X, files_in, photos


@pytest.fixture(autouse=True)
def inputs(in_a_scratch_folder):
    shutil.copy(CNN, "m.onnx")
    paths, _ = photos(4)
    np.savez("x.npz", image=X[:2])
    np.savez("y.npz", labels=[0, 1])
    Path("m.csv").write_text("path,label\n" + "".join(f"{p},{i}\n" for i, p in enumerate(paths)))
    Path("tokenizer.json").write_text("{}")
    Path("map.txt").write_text("fc fc")
    os.link(paths[0], "sample.html")
    for link, target in {"model.svg": "m.onnx", "map.html": "map.txt", "x.html": "x.npz"}.items():
        os.symlink(target, link)


def run(arguments):
    return CliRunner().invoke(main, arguments.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    "arguments",
    [
        "extract m.onnx -o o.npz --save-graph ./o.npz",
        "extract m.onnx -i image=x.npz -o x.npz",
        "extract m.onnx -i x.npz --loss cross-entropy --labels y.npz -o y.npz",
        "extract m.onnx --save-graph tokenizer.json",
        "extract m.onnx --data m.csv --save-graph photos/cat/00.png",
        "extract m.onnx --data photos --save-graph photos/new.png",
        "extract m.onnx --data photos --save-metrics o --save-graph o",
        "extract m.onnx --data photos --save-metrics o --save-masks o",
        "extract m.onnx --data photos -o photos",
        "extract m.onnx --data photos -o run --save-graph run",
        "extract m.onnx --data photos -o run --save-metrics run/manifest.json",
        "extract m.onnx --data photos -o run --save-metrics run/.pending/m.csv",
        "extract m.onnx --data photos -o run --save-masks photos/masks",
        "report m.onnx --data m.csv -o sample.html",
        "report m.onnx -i x.npz -o x.html",
        "rank m.onnx --data photos -o sample.html",
        "rank m.onnx --data photos -o tokenizer.json",
        "diff m.onnx m.onnx --data photos -o sample.html",
        "diff m.onnx m.onnx --map map.txt -o map.html",
        "explain m.onnx -i photos/cat/01.png --baseline x.npz -o x.html",
        "finetune m.onnx --data photos -o photos/cat/00.png",
        "finetune m.onnx --data photos -o o.onnx --save-metrics o.onnx",
        "draw m.onnx -o model.svg",
        "export m.onnx -o model.svg",
        "cut m.onnx --to relu1 -o model.svg",
    ],
)
def test_no_output_is_another_output_or_an_input(arguments):
    before, result = files_in("."), run(arguments)
    assert (result.exit_code, "Choose a" in result.output) == (2, True), result.output
    assert files_in(".") == before


def test_outputs_may_lie_beside_the_data_and_in_the_stores_folder():
    for _ in range(2):
        result = run("extract m.onnx --data photos -o photos/run --save-metrics photos/run/m.csv")
        assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    "arguments",
    [
        "summary LONG",
        "summary LONG.json",
        "extract m.onnx -i LONG",
        "extract m.onnx -o LONG.npz",
        "extract m.onnx --data LONG",
        "extract m.onnx --data photos --labels LONG",
        "extract m.onnx --data photos -o LONG",
        "extract m.onnx --data photos --save-metrics LONG",
        "extract m.onnx --custom-ops LONG",
        "diff m.onnx m.onnx --map LONG",
        "diff m.onnx m.onnx --data LONG",
    ],
)
def test_an_over_long_name_is_a_short_error(arguments):
    result = run(arguments.replace("LONG", "n" * 300))
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1), result.output


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (PermissionError(errno.EACCES, "Permission denied", "a"), 2, "a: Permission denied."),
        (KeyboardInterrupt(), 130, "Aborted"),
        (EOFError("a bug"), 2, "Traceback"),
    ],
)
def test_no_failure_of_diff_has_the_status_of_drift(monkeypatch, error, status, words):
    def fail(*arguments):
        raise error

    monkeypatch.setattr("graphtap.analysis.diff.compare", fail)
    result = run("diff m.onnx m.onnx")
    assert (result.exit_code, words in result.output) == (status, True), result.output


def process(arguments, stdout):
    environment = {**os.environ, "PYTHONPATH": str(CNN.parents[1])}
    command = [sys.executable, "-m", "graphtap", *arguments.split()]
    done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, env=environment)
    return done.returncode, done.stderr.decode()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's full device")
@pytest.mark.parametrize("arguments", ["--help", "diff m.onnx m.onnx"])
def test_a_full_disk_on_standard_output_is_a_short_error(arguments):
    with open("/dev/full", "w") as full:
        assert process(arguments, full) == (2, "Error: No space left on device.\n")


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        assert process("diff m.onnx m.onnx", pipe) == (141, "")
