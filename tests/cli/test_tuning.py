"""`graphtap rank`, `cut` and `finetune`."""

import csv
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

from graphtap.analysis.tuning.loss_function import LossFunction
from graphtap.cli import main
from harness.mxnet_files import WEIGHTS, checkpoint, classifier
from harness.onnx_models import CNN, randn, run_plain

NASTY = "<script>$(alert) 'it'\x1b[2J"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(CNN, "cnn.onnx")
    random = np.random.default_rng(0)
    for channel, name in enumerate(("cat", "dog", "fox")):
        Path("my photos", name).mkdir(parents=True)
        for index in range(6):
            pixels = random.integers(0, 128, (32, 32, 3), np.uint8)
            pixels[..., channel] += 127
            Image.fromarray(pixels).save(f"my photos/{name}/{index}.png")
    np.save("x.npy", randn(12, 3, 32, 32))
    np.save("one.npy", np.zeros(12, int))


def run(arguments, status=0):
    result = CliRunner().invoke(main, shlex.split(arguments), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def follow(result):
    """Runs the command on the last line, and gives its words."""
    program, arguments = result.stdout.splitlines()[-1].split(" ", 1)
    assert program == "graphtap"
    run(arguments)
    return shlex.split(arguments)


def shape_of(path):
    (found,) = run_plain(path, {"image": randn(2, 3, 32, 32)}).values()
    return found.shape


def test_ranking_features_shows_the_columns_and_ends_with_a_cut():
    result = run("rank cnn.onnx --data 'my photos' -c stem -c block")
    lines = result.stdout.splitlines()
    assert lines[0].startswith("Best features: stem")
    assert lines[3].split() == ["layer", "z-LogME", "accuracy", "width", "compute"]
    assert lines[4].split()[-3:] == ["8", "16%", "best"]
    assert follow(result) == ["cut", "cnn.onnx", "--to", "stem", "-o", "cnn-features.onnx"]
    assert shape_of("cnn-features.onnx") == (2, 8, 16, 16)


@pytest.mark.parametrize("by", ["trials", "rgn"])
def test_the_next_finetune_reads_the_data_as_the_ranking_did(by):
    given = "--data 'my photos' --batch-size 6 --seed 2 --mean 0.5,0.4,0.3 --bgr"
    result = run(f"rank cnn.onnx --purpose finetune --by {by} --budget 600 {given}")
    assert ("It ties with" in result.stdout) == (by == "trials")
    words = follow(result)
    assert words[0] == "finetune" and "--budget" not in words
    assert given in shlex.join(words)
    assert shape_of("cnn-tuned.onnx") == (2, 3)


@pytest.mark.parametrize("purpose", ["features", "finetune"])
def test_the_next_command_keeps_an_mxnet_model_in_its_format(purpose, tmp_path):
    checkpoint(tmp_path, classifier(), WEIGHTS)
    np.savez("data.npz", data=randn(24, 2, 5, 5), labels=np.arange(24) % 4)
    words = follow(run(f"rank net-symbol.json --data data.npz --purpose {purpose}"))
    assert Path(words[-1]).exists() and Path(words[-1][:-11] + "0000.params").exists()


def test_the_json_file_and_the_printed_json_agree():
    found = json.loads(run("rank cnn.onnx --data 'my photos' --json -o ranking.json").stdout)
    assert found == json.loads(Path("ranking.json").read_text())
    assert {item["layer"]: item["width"] for item in found["candidates"]} == {
        "stem": 8,
        "block": 8,
        "fc": 10,
    }
    assert (found["samples"], found["cheapest"]) == (18, "stem")


def test_a_layers_name_stays_text_on_the_screen_in_the_page_and_in_the_command():
    model = onnx.load(CNN)
    for node in model.graph.node:
        node.name = node.name.replace("stem", NASTY)
    onnx.save(model, "odd.onnx")
    assert "\x1b" not in run("rank odd.onnx --data 'my photos' -o ranking.html").stdout
    page = Path("ranking.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and "<script>$" not in page
    following = json.loads(run("rank odd.onnx --data 'my photos' --json").stdout)["next"]
    assert shlex.split(following)[4] == NASTY


def test_the_page_holds_no_folder_even_in_what_it_copies():
    model, data = Path(CNN).resolve(), Path("my photos").resolve()
    run(shlex.join(["rank", str(model), "--data", str(data), "-o", "ranking.html"]))
    page = Path("ranking.html").read_text(encoding="utf-8")
    assert str(model.parent) not in page and str(data.parent) not in page
    assert 'data-copy="graphtap cut cnn.onnx --to' in page and "without their folders" in page


def test_cut_says_what_the_part_takes_and_gives():
    said = run("cut cnn.onnx --from stem --to block --head 5 -o part.onnx").stdout
    assert "Takes: relu0 float32[batch,8,16,16]\nGives: logits float32[batch,5]" in said
    assert run_plain("part.onnx", {"relu0": randn(2, 8, 16, 16)})["logits"].shape == (2, 5)


def test_finetune_shows_each_epoch_and_writes_metrics():
    options = "--train block --epochs 2 --save-metrics m.csv --json -o tuned.onnx"
    result = run(f"finetune cnn.onnx --data 'my photos' {options}")
    assert [line[:8] for line in result.stderr.splitlines()] == ["epoch 1:", "epoch 2:"]
    record = json.loads(result.stdout)
    assert record["classes"] == ["cat", "dog", "fox"]
    with open("m.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 2 * 18
    last = [float(r["loss"]) for r in rows if (r["phase"], r["epoch"]) == ("validation", "1")]
    assert np.mean(last) == pytest.approx(record["epochs"][1]["validation_loss"], abs=1e-6)


def test_a_budget_too_short_for_any_trial_names_no_winner():
    result = run("rank cnn.onnx --data 'my photos' --purpose finetune --budget 1e-9 -o r.html")
    assert result.stdout.startswith("Undecided") and "--train auto" in result.stdout
    assert "Undecided" in Path("r.html").read_text(encoding="utf-8")


def test_the_options_of_a_task_reach_the_training():
    shutil.copytree("my photos/fox", "held/fox")
    options = "--validation held --class-weights cat=2 --augment flip,crop --lr fc=0.01 --lr 1e-4"
    trained = "--train block --train fc --epochs 1 --json -o t.onnx"
    record = json.loads(run(f"finetune cnn.onnx --data 'my photos' {options} {trained}").stdout)
    assert (record["lr"], record["rates"]) == (1e-4, {"fc.weight": 0.01, "fc.bias": 0.01})
    assert "18 samples were trained on, and 6 held out." in record["notes"]


def test_finetune_says_what_auto_chose():
    said = run("finetune cnn.onnx --data 'my photos' --train auto --epochs 1 -o tuned.onnx").stdout
    assert said.startswith("Wrote tuned.onnx, with epoch 1 of 1.")
    assert "Trials chose to train" in said


@pytest.mark.parametrize("steps", [0, 2])
def test_ctrl_c_leaves_the_best_epoch_if_there_is_one(steps, monkeypatch):
    gradient, allowed = LossFunction.gradient, iter(range(steps))
    interrupts = []

    def interrupted(*args):
        if next(allowed, None) is None:
            interrupts.append(KeyboardInterrupt)
            raise KeyboardInterrupt
        return gradient(*args)

    monkeypatch.setattr(LossFunction, "gradient", interrupted)
    result = run("finetune cnn.onnx --data 'my photos' --train block -o tuned.onnx", 130)
    assert "Stopped" in result.stderr
    assert len(interrupts) == 1
    if steps:
        assert shape_of("tuned.onnx") == (2, 3)
        assert "of 2." in result.stdout
    else:
        assert not Path("tuned.onnx").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("rank cnn.onnx", "--data"),
        ("rank cnn.onnx --data x.npy", "has no labels"),
        ("rank cnn.onnx --data 'my photos' --by snr", "--purpose finetune"),
        ("rank cnn.onnx --data 'my photos' -o r.txt", ".html or .json"),
        ("cut cnn.onnx --to blok -o part.onnx", "block"),
        ("cut cnn.onnx --to block -o cnn.onnx", "would overwrite"),
        ("cut cnn.onnx --to block -o nowhere/part.onnx", "does not exist"),
        ("finetune cnn.onnx --data x.npy -o t.onnx", "has no labels"),
        ("finetune cnn.onnx --data x.npy --labels one.npy -o t.onnx", "two classes or more"),
        ("finetune cnn.onnx --data 'my photos' --train pool -o t.onnx", "no weights to train"),
        ("finetune cnn.onnx --data 'my photos' --train '*' --lr 1e9 -o t.onnx", "diverged"),
        ("finetune cnn.onnx --data 'my photos' -o cnn.onnx", "would overwrite"),
        ("finetune cnn.onnx --data 'my photos' -o t.onnx --save-metrics t.onnx", "two files"),
    ],
)
def test_a_mistake_is_named_and_the_source_stays(arguments, words):
    assert words in run(arguments, 2).stderr
    assert Path("cnn.onnx").read_bytes() == CNN.read_bytes()
