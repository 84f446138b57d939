"""Runs the commands that show a model."""

from pathlib import Path

import onnx
from click.testing import CliRunner
from onnx import helper

from graphtap.cli import main
from harness.onnx_models import build, parse, randn

SCRIPT = "</script><script>alert(1)</script>"
IMAGE = '"><img src=x onerror=alert(2)>&amp;{{ 7 * 7 }}'
FORMULA, ESCAPE = "=cmd|' /C calc'!A0", "[bold]a\x1b[2J\u202eb\x00"


def command(name, model, *arguments, folder=Path(), status=0):
    """`model` is a path, or bytes or a ModelProto, which are saved in `folder`."""
    if not isinstance(model, Path):
        data = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        (model := folder / "net.onnx").write_bytes(data)
    arguments = [name, *map(str, [model, *arguments])]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False, color=True)
    assert result.exit_code == status, result.output
    return result.output


def written(name, model, out, *arguments):
    command(name, model, "-o", out, *arguments, folder=out.parent)
    return out


def hostile():
    """Every name is markup, a formula or a terminal's escape, and the output holds NaN."""
    nodes = [
        helper.make_node("Conv", ["<script>", FORMULA], [ESCAPE], FORMULA),
        helper.make_node("Relu", [ESCAPE], [IMAGE], ESCAPE),
        helper.make_node("Neg", [IMAGE], ["negative"], IMAGE),
        helper.make_node("Sqrt", ["negative"], [SCRIPT], "<script>"),
    ]
    return build(nodes, {"<script>": ["<b>", 3, 6, 6]}, [SCRIPT], {FORMULA: randn(4, 3, 3, 3)})


def flat_transformer(count, **changed):
    """A transformer without layer names, and its weights. Each node is named as its result."""
    weights = {"words": randn(20, 8), "scale": randn(8), "shift": randn(8, seed=1)}
    lines = ["h0 = Gather(words, input_ids)"]
    for i in range(count):
        shapes = {
            "q": (8, 8),
            "k": (8, 8),
            "v": (8, 8),
            "o": (8, 8),
            "up": (8, 16),
            "down": (16, 8),
        }
        for at, (name, shape) in enumerate(shapes.items()):
            weights[f"{name}{i}"] = randn(*shape, seed=10 * i + at) / 4
        lines += f"""norm{i} = LayerNormalization(h{i}, scale, shift)
            queries{i} = MatMul(norm{i}, q{i})
            keys{i} = MatMul(norm{i}, k{i})
            values{i} = MatMul(norm{i}, v{i})
            turned{i} = Transpose<perm=[0,2,1]>(keys{i})
            scores{i} = MatMul(queries{i}, turned{i})
            weights{i} = Softmax(scores{i})
            mixed{i} = MatMul(weights{i}, values{i})
            attended{i} = MatMul(mixed{i}, o{i})
            sum{i} = Add(h{i}, attended{i})
            middle{i} = LayerNormalization(sum{i}, scale, shift)
            wide{i} = MatMul(middle{i}, up{i})
            active{i} = Relu(wide{i})
            narrow{i} = MatMul(active{i}, down{i})
            h{i + 1} = Add(sum{i}, narrow{i})""".splitlines()
    body = "\n".join(f"[{line.split()[0]}] {line}" for line in lines)
    text = f"g (int64[N,T] input_ids) => (h{count}) {{ {body} }}"
    return parse(text, weights=weights | changed), weights
