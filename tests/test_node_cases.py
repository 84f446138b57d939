"""ONNX's own node test cases, against their published outputs."""

import functools
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import graphtap as gt
from graphtap.graph import facts
from graphtap.graph.operators import RANDOM
from graphtap.graph.shapes import dims

PARTS = 8


@functools.cache
def all_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def as_python(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [as_python(item) for item in value]
    return value if value is None else np.asarray(value)


def opens(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options)
    except Exception:
        return None


def same(found, expected, case):
    if isinstance(expected, list):
        pairs = zip(found, expected, strict=False)
        return len(found) == len(expected) and all(same(a, b, case) for a, b in pairs)
    if expected is None or found is None:
        return found is expected
    if expected.dtype.kind in "OU":
        return found.tolist() == expected.tolist()
    if found.dtype != expected.dtype or found.shape != expected.shape:
        return False
    if expected.dtype.kind in "iub":
        return np.array_equal(found, expected)
    a, b = found.astype(np.float64), expected.astype(np.float64)
    return np.allclose(a, b, rtol=case.rtol, atol=case.atol, equal_nan=True)


def runtime_result(session, feeds):
    """What an untouched session gives, with the types that NumPy lacks read from memory."""
    import ctypes

    import onnx_ir as ir

    def given(array):
        if not isinstance(array, np.ndarray) or array.dtype.isbuiltin != 2:
            return array
        tensor = ir.Tensor(array)
        bits = np.zeros(array.shape, f"u{array.itemsize}")
        bits.reshape(-1).view("u1")[: tensor.nbytes] = np.frombuffer(tensor.tobytes(), "u1")
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(tensor.dtype))

    def taken(value):
        content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        tensor = onnx.TensorProto(
            dims=value.shape(), data_type=value.element_type(), raw_data=content
        )
        return numpy_helper.to_array(tensor)

    feeds = {name: given(value) for name, value in feeds.items() if value is not None}
    narrow = ("bfloat", "float8", "float4", "float6", "int4", "int2")
    if not any(word in output.type for output in session.get_outputs() for word in narrow):
        return session.run(None, feeds)
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy
    values = {k: wrap(v) if isinstance(v, np.ndarray) else v for k, v in feeds.items()}
    return [taken(value) for value in session.run_with_ort_values(None, values)]


def check(case):
    """`published`, or why the case says nothing of graphtap, or `wrong`."""
    session = opens(case.model)
    if session is None:
        return "the runtime cannot open it"
    graph = case.model.graph
    given, published = (as_python(list(part)) for part in case.data_sets[0])
    feeds = dict(zip((value.name for value in graph.input), given, strict=True))
    try:
        plain = runtime_result(session, feeds)
    except Exception:
        return "the runtime cannot run it"
    model = gt.load(case.model)
    result = model.tap()(feeds)
    check_facts(model, result, feeds)
    check_facts(gt.load(with_dynamic_sizes(case.model, feeds)), result, feeds)
    found = [result.values[value.name] for value in graph.output]
    if same(found, published, case):
        return "published"
    if RANDOM & {node.op_type for node in graph.node} or "training_dropout" in case.name:
        return "random"
    return "the runtime differs from the standard" if same(found, plain, case) else "wrong"


def with_dynamic_sizes(model, feeds):
    """Data has symbolic sizes, and small integer inputs are constants, as in real models."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for value in copy.graph.input:
        array = feeds[value.name]
        if (isinstance(array, np.ndarray) and array.dtype == np.int64 and array.ndim < 2) or (
            value.name in ("scales", "roi") and array is not None
        ):
            copy.graph.initializer.append(numpy_helper.from_array(array, value.name))
        else:
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
    return copy


def check_facts(model, result, feeds):
    """All that inference claimed before the run is true of it."""
    source = model.source
    sizes = {}
    for value in source.model.graph.inputs:
        if facts.is_tensor(value):
            sizes |= zip(
                map(str, facts.shape_of(value) or ()), feeds[value.name].shape, strict=False
            )
    for name, value in source.values.items():
        array = result.values.get(name)
        if not isinstance(array, np.ndarray) or value.graph is not source.model.graph:
            continue
        assert value.dtype is None or value.dtype.numpy() == array.dtype, name
        claims = []
        if (shape := facts.shape_of(value)) is not None:
            assert len(shape) == array.ndim, name
            claims += zip(shape, array.shape, strict=True)
        if (data := facts.data_of(value)) is not None and data.dtype == object:
            claims += zip(data.flat, array.flat, strict=True)
        for dim, size in claims:
            if dim is not None and dims.shown(dim) is not None:
                assert dims.evaluate(dim, sizes) == size, (name, dim)


@pytest.mark.parametrize("part", range(PARTS))
def test_node_cases_give_their_published_outputs(part):
    verdicts = {}
    for case in all_cases()[part::PARTS]:
        try:
            verdicts[case.name] = check(case)
        except (gt.GraphtapError, AssertionError) as error:
            verdicts[case.name] = f"wrong: {error}"
    assert {name: text for name, text in verdicts.items() if text.startswith("wrong")} == {}
    assert list(verdicts.values()).count("published") > 0.7 * len(verdicts)
