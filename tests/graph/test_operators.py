"""The operator table, and that a quantised model is treated like its float original."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime import quantization
from onnxruntime.capi._pybind_state import get_all_operator_schema

import graphtap as gt
from graphtap.graph import operators
from harness.onnx_models import parse, randn, relative_error

SCHEMAS = {s.name: s for s in [*get_all_operator_schema(), *onnx.defs.get_all_schemas()]}


def node(op_type, inputs=0, **attributes):
    values = [ir.Value(name=str(index)) for index in range(inputs)]
    return ir.node(op_type, values, attributes)


def test_every_name_in_the_table_is_a_real_operator():
    sets = [found for found in vars(operators).values() if isinstance(found, frozenset)]
    plain = {form.plain for form in operators.FORMS.values()}
    names = plain.union(
        *sets, *operators.FAMILIES.values(), operators.FORMS, operators.UNREAD_INPUT
    )
    assert len(names) > 150
    assert names - set(SCHEMAS) == set()


def test_no_operator_has_two_families():
    for a, b in itertools.combinations(operators.FAMILIES.values(), 2):
        assert not a & b


@pytest.mark.parametrize("name", operators.FORMS)
def test_a_form_has_its_scales_and_operands_where_its_schema_says(name):
    inputs = [x.name.lower() for x in SCHEMAS[name].inputs]
    if (scale := operators.output_scale(name)) is not None:
        assert inputs[scale].split("_")[0] in ("y", "c", "z", "reduced")
        assert inputs[scale].endswith("scale") and inputs[scale + 1].endswith("zero_point")
    operands = [inputs[int(x.name)] for x in operators.operands(node(name, len(inputs)))]
    assert operands and not [x for x in operands if x.endswith(("_scale", "zero_point"))]


def test_a_form_names_its_weights_as_the_plain_operator_does():
    roles = [operators.weight_role(node("QLinearConv", 9), index) for index in range(9)]
    assert roles == [None, None, None, "weight", None, None, None, None, "bias"]


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("b a", [(2, 3)]),
        ("...ij, ...jk", [(5, 6, 2, 3), (6, 3, 4)]),
        ("i...j,j->...i", [(2, 5, 6, 3), (3,)]),
        ("ii", [(3, 3)]),
    ],
)
def test_an_einsum_is_read_as_numpy_reads_it(equation, shapes):
    arrays = [randn(*shape) for shape in shapes]
    expected = np.einsum(equation, *arrays)
    terms, result = operators.einsum_subscripts(node("Einsum", equation=equation))
    arguments = []
    for term, array in zip(terms, arrays, strict=True):
        arguments += [
            array,
            [ord(c) % 32 + 10 * c.isalpha() for c in operators.einsum_axes(term, array.ndim)],
        ]
    axes = [ord(c) % 32 + 10 * c.isalpha() for c in operators.einsum_axes(result, expected.ndim)]
    np.testing.assert_allclose(np.einsum(*arguments, axes), expected, rtol=1e-5)


# The input's shape, the nodes, the weights' shapes, and the sample and channel axes of `y`. No
# layout is the one that graphtap assumes where it knows nothing, and every batch has a fixed size,
# so that only the operators can show the axes.
LAYERS = {
    "conv": ((3, 4, 9), "y = Conv(x, w, b)", {"w": (6, 4, 3), "b": (6,)}, (0, 1)),
    "matmul": (
        (3, 2, 5, 8),
        "t = Transpose <perm = [1, 2, 0, 3]> (x)  h = MatMul(t, w)  y = Add(b, h)",
        {"w": (8, 6), "b": (6,)},
        (2, 3),
    ),
    "gemm": (
        (3, 8),
        "h = Gemm(x, w, b)  u = Unsqueeze(h, zero)  y = Concat <axis = 0> (u, u)",
        {"w": (8, 6), "b": (6,)},
        (1, 2),
    ),
    "lstm": (
        (5, 3, 8),
        "h = LSTM <hidden_size = 16> (x, w, r)  y = Squeeze(h, one)",
        {"w": (1, 64, 8), "r": (1, 64, 16)},
        (1, 2),
    ),
    "attention": (
        (3, 5, 8),
        """h = com.microsoft.Attention <num_heads = 2> (x, w, b)
        y = Transpose <perm = [0, 2, 1]> (h)""",
        {"w": (8, 24), "b": (24,)},
        (0, 1),
    ),
    "written-out attention": (
        (3, 5, 8),
        """q = MatMul(x, w)  k = Transpose <perm = [0, 2, 1]> (q)  s = MatMul(q, k)
        p = Softmax(s)  h = MatMul(p, q)  y = Transpose <perm = [2, 0, 1]> (h)""",
        {"w": (8, 6)},
        (1, 0),
    ),
}
# Each form of each layer, with an operator that ONNX Runtime's quantiser must have put in.
TWINS = [
    *[(layer, "QDQ", "DequantizeLinear") for layer in LAYERS],
    ("conv", "QOperator", "QLinearConv"),
    ("matmul", "QOperator", "QLinearAdd"),
    ("gemm", "QOperator", "QGemm"),
    ("written-out attention", "QOperator", "QLinearSoftmax"),
    ("conv", "dynamic", "ConvInteger"),
    ("matmul", "dynamic", "MatMulInteger"),
    ("gemm", "dynamic", "MatMulInteger"),
    ("lstm", "dynamic", "DynamicQuantizeLSTM"),
    ("attention", "dynamic", "QAttention"),
    ("written-out attention", "dynamic", "MatMulInteger"),
]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.feeds = iter([{"x": x}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize(("layer", "form", "operator"), TWINS)
def test_a_quantised_model_is_pooled_like_its_float_twin(layer, form, operator, tmp_path):
    shape, nodes, shapes, (batch, channel) = LAYERS[layer]
    weights = {name: randn(*size, seed=len(size)) / 4 for name, size in shapes.items()}
    weights |= {name: [axis] for axis, name in enumerate(["zero", "one"]) if name in nodes}
    text = f"g (float{list(shape)} x) => (float[] y) {{ {nodes} }}"
    paths, x = [tmp_path / "float.onnx", tmp_path / "quantised.onnx"], randn(*shape, seed=9)
    onnx.save(parse(text, weights=weights, com_microsoft=1), paths[0])
    options = {
        "weight_type": quantization.QuantType.QUInt8,
        "extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT},
    }
    if form == "dynamic":
        quantization.quantize_dynamic(*paths, **options)
    else:
        options |= {"activation_type": quantization.QuantType.QUInt8}
        if form == "QDQ":
            options |= {"op_types_to_quantize": ["Conv", "MatMul", "Gemm", "LSTM", "Attention"]}
        quantization.quantize_static(
            *paths, Calibration(x), quantization.QuantFormat[form], **options
        )
    assert operator in {node.op_type for node in onnx.load(paths[1]).graph.node}

    y = gt.extract(paths[0], x, "y").values["y"]
    expected = np.moveaxis(y, (batch, channel), (0, 1)).reshape(3, y.shape[channel], -1).mean(2)
    for path, tolerance in zip(paths, (1e-5, 0.05), strict=True):
        model = gt.load(path)
        axes, value = model.source.axes, model.source.values["y"]
        assert (axes.batch(value), axes.channel_or_usual(value, y.ndim)) == (batch, channel)
        assert relative_error(model.tap("y", reduce="mean")(x).values["y"], expected) < tolerance
