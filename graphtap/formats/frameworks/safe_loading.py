"""Opens `.keras` and `.pt2` files without running the code that they can hold."""

from __future__ import annotations

import ast
import importlib.util
import io
import json
import os
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graphtap.errors import GraphtapError, ModelError
from graphtap.formats.files import head
from graphtap.formats.frameworks.error_messages import missing_package, one_line

# Each back end, and the exporter that it needs.
_BACKENDS = {"jax": "jax2onnx", "tensorflow": "tf2onnx", "torch": "onnxscript"}
# Older releases of Keras have known ways round `safe_mode`.
_SAFE_KERAS = (3, 13)
_TRUST = "If you trust the file, open it with `{}` and pass the result to `gt.load`."

_PLAIN_MEMBERS = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|data/weights/weight_\d+"
    r"|data/constants/tensor_\d+"
)
_CONFIGS = (
    "data/weights/model_weights_config.json",
    "data/constants/model_constants_config.json",
)
_GRAPH, _SAMPLE = "models/model.json", "data/sample_inputs/model.pt"
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|higher_order|quantized_decomposed)\.(?!from_file|save|__[^.]*__\.__)"
    r"\w+(\.(?!__)\w+)?|_operator\.(?!attrgetter|methodcaller|call)[a-z_]+|math\.[a-z]\w*"
    r"|torch\.sym_\w+"
)
_FORMULAS = re.compile(
    "Symbol|Integer|Rational|Float|Add|Mul|Pow|Mod|Max|Min|Abs|And|Or|Not|Equality|Unequality"
    "|(Strict)?(Less|Greater)Than|(Floor|Ceil|Clean|IntTrue|FloatTrue)Div|PythonMod|PowByNatural"
    "|FloatPow|ToFloat|(Trunc|Floor|Ceil|Round)ToInt|true|false|oo|[suz]u?f?[0-9]+"
)


def load(path: Path) -> Any:
    if not head(path, ModelError).startswith(b"PK"):
        raise ModelError(f"{path} is not a {path.suffix} file, which is a zip archive.")
    if not zipfile.is_zipfile(path):
        raise ModelError(f"{path} is truncated or damaged. Copy or save it again.")
    try:
        return _keras(path) if path.suffix == ".keras" else _program(path)
    except (GraphtapError, MemoryError):
        raise
    except Exception as cause:
        raise ModelError(f"{path} cannot be read: {one_line(cause)}") from cause


def _keras(path: Path) -> Any:
    chosen = "keras" in sys.modules or "KERAS_BACKEND" in os.environ
    usable = [b for b, e in _BACKENDS.items() if all(map(importlib.util.find_spec, (b, e)))]
    try:
        # Keras's default is TensorFlow, whether or not it is installed.
        if usable and not chosen:
            os.environ["KERAS_BACKEND"] = usable[0]
        import keras
    except ImportError as cause:
        raise missing_package(f"reading {path}", "keras", cause) from cause
    finally:
        if not chosen:
            os.environ.pop("KERAS_BACKEND", None)
    trust = _TRUST.format("keras.saving.load_model")
    if tuple(map(int, keras.__version__.split(".")[:2])) < _SAFE_KERAS:
        raise ModelError(
            f"Keras {keras.__version__} cannot open {path} safely. Upgrade it. {trust}"
        )
    try:
        return keras.saving.load_model(path.absolute(), compile=False, safe_mode=True)
    except (ValueError, TypeError) as cause:
        if re.search("safe_mode|unsafe_deserialization|Could not locate", str(cause)):
            raise ModelError(
                f"{path} needs Python code: it has a Lambda layer, a pickle or a class of its "
                f"author's. {trust}"
            ) from cause
        raise


def _program(path: Path) -> Any:
    """Load a `.pt2` file.

    `torch.export.load` has no safe mode, so it gets a copy with only plain data in it.
    """
    try:
        import torch
    except ImportError as cause:
        raise missing_package(f"reading {path}", "torch", cause) from cause

    def refusal(what: str) -> ModelError:
        return ModelError(
            f"{path} holds {what}, which could run any code. {_TRUST.format('torch.export.load')}"
        )

    copy = io.BytesIO()
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(copy, "w") as plain:
        members = {name.partition("/")[2]: name for name in archive.namelist()}
        if any(name not in members for name in (_GRAPH, *_CONFIGS)):
            raise refusal("compiled code, or the pickles of an older PyTorch")
        for name in (_GRAPH, *_CONFIGS):
            data = json.loads(archive.read(members[name]))
            if name == _GRAPH:
                # Guards are Python source, and only repeat what the shapes say.
                data["guards_code"] = []
            if (found := next(_code(data), None)) is not None:
                raise refusal(found)
            plain.writestr(f"model/{name}", json.dumps(data))
        for name in filter(_PLAIN_MEMBERS.fullmatch, members):
            plain.writestr(f"model/{name}", archive.read(members[name]))
        # The sample inputs are a pickle.
        plain.writestr(f"model/{_SAMPLE}", b"")
    copy.seek(0)
    return torch.export.load(copy)


def _code(data: Any, key: str = "") -> Iterator[str]:
    """The parts of a `.pt2` file's JSON that PyTorch would unpickle, import or evaluate."""
    if isinstance(data, dict):
        for inner, item in data.items():
            if key == "config" and not _is_name(inner):
                yield f"the odd name {inner!r:.60}"
            yield from _code(item, inner)
    elif isinstance(data, list):
        for item in data:
            yield from _code(item, key)
    elif key == "use_pickle" and data:
        yield "a pickle"
    elif not isinstance(data, str):
        return
    elif key == "path_name" and not re.fullmatch(r"(weight|tensor)_\d+", data):
        yield "a pickle"
    elif key == "expr_str" and not _is_formula(ast.parse(data, mode="eval").body):
        yield f"the expression {data!r:.60}"
    elif key in ("target", "as_operator") and not _OPERATOR.fullmatch(data):
        yield f"a call of {data!r:.60}"
    elif key in ("in_spec", "out_spec") and re.search("defaultdict|__enum__|\\\\u00", data):
        yield "the name of a module to import"
    elif (key.endswith(("name", "names")) or key == "fqn") and not _is_name(data):
        yield f"the odd name {data!r:.60}"


def _is_name(text: str) -> bool:
    """Whether a name is harmless in the Python source that PyTorch generates from it."""
    return re.fullmatch(r"[\w.@-]*", text) is not None


def _is_formula(node: ast.expr, quoted: bool = False) -> bool:
    """Whether an expression is plain SymPy arithmetic on sizes, and so safe to evaluate."""
    match node:
        case ast.Call(func=ast.Name(id=name), args=args, keywords=keywords):
            # SymPy evaluates text that it is given anywhere but as a name or a number.
            parts = [*args, *(keyword.value for keyword in keywords)]
            quoted = name in ("Symbol", "Float")
            return _is_formula(node.func) and all(_is_formula(part, quoted) for part in parts)
        case ast.Name(id=name):
            return _FORMULAS.fullmatch(name) is not None
        case ast.Constant(value=str(text)):
            return quoted and re.fullmatch(r"[\w.+-]+", text) is not None
        case ast.UnaryOp(operand=operand):
            return _is_formula(operand)
    return isinstance(node, ast.Constant)
