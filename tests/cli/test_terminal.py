"""What `extract` prints into a terminal, and the headings of `--help`."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import TensorProto, helper, numpy_helper

from graphtap.cli import COMMANDS, main, output

X = np.linspace(-1, 2, 8, dtype=np.float32).reshape(2, 4)
WEIGHT = np.roll(np.eye(4, dtype=np.float32), 1, axis=0) * 0.9
STEPS = ("fc/MatMul", "act/Neg", "act/Neg_1", "act/Tanh", "norm/Abs", "norm/Softsign")
LLAMA = Path(__file__).parents[2] / "models" / "tiny-llama" / "model.onnx"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def save_blocks(count, named=True, aside=None):
    """Equal blocks in a row. The operator `aside` reads in blocks 3 and 5, and feeds nothing."""
    nodes, last = [], "x"
    for block in range(count):
        for step in STEPS:
            op, name = re.sub(r".*/|_1", "", step), f"/encoder/layers.{block}/{step}"
            name = name if named else f"node{len(nodes)}"
            inputs = [last, "w"] if op == "MatMul" else [last]
            nodes.append(helper.make_node(op, inputs, [last := f"{name}_output_0"], name))
            if aside and block in (3, 5) and step == "act/Neg":
                nodes.append(helper.make_node(aside, [last], [f"aside{block}"], f"{name}_aside"))
    nodes.append(helper.make_node("Identity", [last], ["y"], "/head/Identity" if named else "head"))
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["N", 4]) for n in "xy")
    graph = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(WEIGHT, "w")])
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), "m.onnx")


def after_blocks(count):
    x = X
    for _ in range(count):
        x = np.abs(np.tanh(x @ WEIGHT))
        x = x / (1 + x)
    return x


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def terminal(monkeypatch):
    def extract(*arguments, width=80, model="m.onnx"):
        with monkeypatch.context() as patch:
            patch.setattr(output, "width", lambda: width)
            patch.setattr(output, "height", lambda: 24)
            lines = run("extract", model, *arguments).splitlines()
        assert max(map(len, lines)) <= width
        return lines

    return extract


def table(lines):
    """The cells of each row by their titles, under the row's name."""
    start = next(i for i, line in enumerate(lines) if re.match("(layer|tensor) .*  min ", line))
    header, *rows = (re.split("  +", line) for line in lines[start : lines.index("", start)])
    return {row[0]: dict(zip(header, row, strict=False)) for row in rows}


@pytest.mark.parametrize(
    ("count", "named", "width"),
    [(20, True, 80), (60, True, 120), (20, False, 120), (60, False, 80)],
)
def test_a_long_table_fits_two_screens_and_counts_every_tensor(terminal, count, named, width):
    save_blocks(count, named)
    lines = terminal("-i", "x.npy", width=width)
    rows = table(lines)
    assert len(lines) <= 46 and len(rows) >= 20
    assert sum(int(row["n"]) for row in rows.values()) == 6 * count + 2
    assert lines[0].startswith("Output y: float32 2×4, from ")
    # Every fold between the input and the output ends with a block.
    ends = r"encoder\.layers\.\d+" if named else r"node(\d+)_output_0"
    for name in list(rows)[1:-1]:
        match = re.fullmatch(ends, name)
        assert match and (named or int(match[1]) % 6 == 5)


def test_a_folded_row_has_the_figures_of_its_layers_output(terminal):
    save_blocks(20)
    lines = terminal("-i", "x.npy")
    row, expected = table(lines)["encoder.layers.1"], after_blocks(2)
    assert [row[k] for k in ("n", "mean", "max")] == [
        "6",
        f"{expected.mean():.3f}",
        f"{expected.max():.3f}",
    ]
    assert "Its figures are of that one alone" in " ".join(lines)


def test_an_alarm_leads_and_is_never_hidden_in_a_fold(terminal):
    save_blocks(20, aside="Log")
    lines = terminal("-i", "x.npy")
    assert lines[1].startswith("The first tensor with a NaN or infinity is 'aside3'")
    assert lines[-1] == "There are warnings above the table."
    rows = table(lines)
    assert {name: row["alarms"] for name, row in rows.items() if "alarms" in row} == {
        "aside3": "NaN",
        "encoder.layers.5": "NaN",
    }
    assert np.isfinite(float(rows["encoder.layers.5"]["max"]))


def test_a_vanishing_gradient_is_shown_where_it_starts(terminal):
    save_blocks(20)
    options = ("-i", "x.npy", "--grad", "y * 1e-6")
    whole = json.loads(run("extract", "m.onnx", *options, "--json"))["tensors"]
    start = [row["tensor"] for row in whole if row["grad"]["trouble"]][-1]
    rows = table(terminal(*options, width=120))
    assert rows[start]["alarms"] == rows["x"]["alarms"] == "vanishing"
    assert "alarms" not in rows["y"]


def test_made_up_inputs_are_said_before_the_table(terminal):
    save_blocks(20)
    assert terminal()[1].startswith("No --input was given")


def test_what_was_asked_for_by_name_is_not_folded(terminal):
    save_blocks(40)
    names = list(table(terminal("-s", "op:Tanh", width=60)))
    assert [re.search(r"layers\.(\d+)", name)[1] for name in names] == list(map(str, range(40)))
    save_blocks(10)
    rows = table(terminal("-i", "x.npy", "-s", "encoder.layers.0", "-s", "*.5"))
    assert list(rows) == ["encoder.layers.0", "encoder.layers.5"]
    assert rows["encoder.layers.0"]["max"] == f"{after_blocks(1).max():.3f}"
    rows = table(terminal("-s", "*", "--compute", "a=y + 1", "--compute", "b=y + 2"))
    assert {"a", "b"} <= set(rows) and len(rows) < 46
    assert "w" in table(terminal("--grad", "y", "--grad-parameters", "w"))


def test_all_and_a_pipe_have_every_row(terminal):
    save_blocks(20)
    assert "122 tensors." in terminal("--all")
    lines = run("extract", "m.onnx").splitlines()
    assert lines[0].split()[:3] == ["layer", "tensor", "operator"] and lines[124] == "122 tensors."


def test_a_data_set_is_folded_too(terminal):
    save_blocks(20)
    row = table(terminal("--data", "x.npy", "--batch-size", 1, width=120))["encoder.layers.0"]
    assert (row["shape"], row["max"]) == ("2×4", f"{after_blocks(1).max():.3f}")


def test_a_decoders_caches_stay_out_of_the_lead(terminal):
    lines = terminal(model=LLAMA)
    assert [line.split(":")[0] for line in lines if line.startswith("Output")] == ["Output logits"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_every_option_once(name):
    listed = re.findall(r"^  (?:-[\w-]+, )*(--[\w-]+)", run(name, "--help"), re.M)
    options = [p for p in main.get_command(None, name).params if p.param_type_name == "option"]
    flags = [max(option.opts, key=len) for option in options if not option.hidden]
    assert sorted(listed) == sorted([*flags, "--help"])


@pytest.mark.parametrize(
    ("name", "flag", "heading"),
    [
        ("extract", "--loss", "Gradients"),
        ("finetune", "--loss", "Training"),
        ("extract", "--seed", "Generating and streaming"),
        ("diff", "--device-b", "Model B alone"),
        ("quantize", "--max-error", "Options"),
    ],
)
def test_help_groups_options_by_what_they_do_in_the_command(name, flag, heading):
    before = re.split(f"^  {flag} ", run(name, "--help"), flags=re.M)[0]
    assert re.findall(r"^(\w.*):$", before, re.M)[-1] == heading
