"""Checks gradients on ONNX's own node test cases. `tools/coverage/gradients.py` runs them all."""

import copy
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from harness.finite_differences import (
    compare_gradients,
    is_float,
)

# What the model declares of its inputs' shapes, and whether those without a gradient are constants.
VARIANTS = [("static", True), ("dynamic", False), ("unknown", False)]
# These cases write out the body of another's function. They are long, so take one variant.
BODIES = "(function bodies)"
# Float inputs that are settings or indices, by position. The standard gives them no gradient.
SETTINGS = {
    "CastLike": {1},
    "Dropout": {1},
    "MelWeightMatrix": {3, 4},
    "OneHot": {0, 1},
    "Range": {1},
    "Resize": {1, 2},
    "Upsample": {1},
    # These boxes put samples on kinks. Random ones are checked in tests/autodiff/test_pooling.py.
    "RoiAlign": {1},
}
NO_SLOPE = {
    "Its result is random, or constant between jumps": (
        "Bernoulli BitCast Ceil EyeLike Floor Hardmax RandomNormalLike RandomUniformLike Round Sign"
    ),
    "It quantises: the straight-through estimate is no slope": (
        "DequantizeLinear DynamicQuantizeLinear QuantizeLinear"
    ),
}


@dataclass
class Case:
    name: str
    operator: str
    model: onnx.ModelProto
    feeds: dict
    wrt: list
    expected: dict
    # Why there is no gradient to check, if there is none.
    exempt: str | None


def as_case(loaded):
    operator = loaded.model.graph.node[-1].op_type
    model, feeds, outputs = _on_tensors(loaded)
    nodes = loaded.model.graph.node
    unread = {x.name for x in loaded.model.graph.input} - set(_reads(nodes))
    wrt = [name for name, x in feeds.items() if is_float(x) and name not in unread]
    exempt = next((why for why, ops in NO_SLOPE.items() if operator in ops.split()), None)
    is_dropping = "training_dropout" in loaded.name and "zero_ratio" not in loaded.name
    if any(node.domain for node in nodes):
        exempt = "It is outside the default domain"
    elif not wrt or not any(map(is_float, outputs.values())):
        exempt = "It has no input, or no output, of float16, float32 or float64"
    elif is_dropping or any(n.op_type == "RandomUniformLike" for n in nodes):
        exempt = next(iter(NO_SLOPE))
    operator = BODIES if "_expanded" in loaded.name else operator
    return Case(loaded.name, operator, model, feeds, wrt, outputs, exempt)


def _reads(nodes):
    """The tensors that nodes read, nested ones too, other than as settings."""
    for node in nodes:
        yield from (x for i, x in enumerate(node.input) if i not in SETTINGS.get(node.op_type, ()))
        for attribute in node.attribute:
            yield from _reads(attribute.g.node)


def _array(x):
    if isinstance(x, onnx.TensorProto):
        return numpy_helper.to_array(x)
    if isinstance(x, list):
        return [_array(item) for item in x]
    return np.asarray(x) if isinstance(x, np.generic) else x


def _on_tensors(loaded):
    """The model, feeds and results, with sequences and optionals taken apart into tensors."""
    model, feeds, outputs = copy.deepcopy(loaded.model), {}, {}
    graph, (given, expected) = model.graph, map(_array, map(list, loaded.data_sets[0]))
    before, after = [], []
    for value, x in zip(loaded.model.graph.input, given, strict=False):
        name, optional = value.name, value.type.HasField("optional_type")
        if not _is_composite(x, optional):
            feeds[name] = x
            continue
        parts = {f"{name}[{k}]": part for k, part in enumerate(x if isinstance(x, list) else [x])}
        feeds |= parts
        graph.input.remove(value)
        graph.input.extend(map(_declaration, parts.items()))
        join = "SequenceConstruct" if isinstance(x, list) else "Identity"
        before.append(helper.make_node(join, list(parts), [f"{name}[]"]))
        before.append(
            helper.make_node("Optional" if optional else "Identity", [f"{name}[]"], [name])
        )
    del graph.output[:]
    for value, y in zip(loaded.model.graph.output, expected, strict=False):
        name, optional = value.name, value.type.HasField("optional_type")
        if optional and y is not None:
            after.append(helper.make_node("OptionalGetElement", [name], [name := f"{name}[]"]))
        parts = {f"{name}[{k}]": part for k, part in enumerate(y)} if isinstance(y, list) else {}
        for k, part in enumerate(parts):
            place = numpy_helper.from_array(np.array(k))
            after.append(helper.make_node("Constant", [], [f"{part}.k"], value=place))
            after.append(helper.make_node("SequenceAt", [name, f"{part}.k"], [part]))
        outputs |= parts or {name: y}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    del graph.node[:]
    graph.node.extend([*before, *loaded.model.graph.node, *after])
    if (before or after) and model.opset_import[0].version < 14:
        # Identity takes sequences from opset 14, and no operator of these cases changes there.
        model.opset_import[0].version = 14
    return model, feeds, outputs


def _declaration(item):
    name, x = item
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)


def _is_composite(x, optional):
    return bool(x) if isinstance(x, list) else optional and x is not None


def check(case, variants=VARIANTS):
    """Check a case in its own type. Returns the `Coverage`."""
    dtype = case.feeds[case.wrt[0]].dtype.type
    return compare_gradients(case.model, case.feeds, case.wrt, [(dtype, *v) for v in variants])
