"""What each ONNX operator is: its family, its properties, its weights and its float equivalent.

A *form* is a quantised or fused operator that does the work of a plain one, as QLinearConv and
FusedConv do that of Conv. A form inherits the plain operator's family, weights and sets, so code
that asks here treats a quantised model like its float original:

    node.op_type in operators.RECURRENT      # LSTM, GRU, RNN and DynamicQuantizeLSTM
    operators.family("QGemm")                # "dense"
    operators.float_equivalent("QGemm")      # "Gemm"
    operators.operand(node, 1)               # the kernel of a Conv, and of a QLinearConv
    operators.weight_role(node, 8)           # "bias", for a QLinearConv
    operators.with_forms("Sigmoid Tanh")     # a set that only one module needs

To add a form, add one row to `FORMS`. To add a plain operator, put its name in each set below
whose comment describes it, in a family, and in `_WEIGHTS` if it has weights. Its gradient goes in
`autodiff/rules/`. It needs a rule in `shapes/shape_rules.py` only if ONNX's inference loses its
symbolic sizes, and one in `shapes/axis_links.py` only if it moves or removes axes.
"""

from __future__ import annotations

import re
from typing import NamedTuple

import onnx_ir as ir

from graphtap.graph import topology
from graphtap.graph.facts import attribute, constant_of, input_at


class Form(NamedTuple):
    """A quantised or fused operator, in terms of the plain one whose work it does."""

    plain: str
    # Where this operator takes each input of the plain one.
    operands: tuple[int, ...] | slice = (0,)
    # The input that holds the scale of a quantised output. The zero point follows it.
    output_scale: int | None = None


FORMS = {
    "ConvInteger": Form("Conv", (0, 1)),
    "FusedConv": Form("Conv", (0, 1, 2)),
    "NhwcConv": Form("Conv", (0, 1, 2)),
    "NhwcFusedConv": Form("Conv", (0, 1, 2)),
    "QLinearConv": Form("Conv", (0, 3, 8), 6),
    "DynamicQuantizeMatMul": Form("MatMul", (0, 1)),
    "FusedMatMul": Form("MatMul", (0, 1)),
    "MatMulBnb4": Form("MatMul", (0, 1)),
    "MatMulInteger": Form("MatMul", (0, 1)),
    "MatMulIntegerToFloat": Form("MatMul", (0, 1)),
    "MatMulNBits": Form("MatMul", (0, 1)),
    "QLinearMatMul": Form("MatMul", (0, 3), 6),
    "FusedGemm": Form("Gemm", (0, 1, 2)),
    "QGemm": Form("Gemm", (0, 3, 6), 7),
    "DynamicQuantizeLSTM": Form("LSTM", slice(8)),
    "QAttention": Form("Attention", (0, 1, 2, 5, 8)),
    "GatherBlockQuantized": Form("Gather", (0, 1)),
    "QEmbedLayerNormalization": Form("EmbedLayerNormalization", slice(8)),
    "SkipLayerNormalization": Form("LayerNormalization", (0, 2, 3)),
    "SimplifiedLayerNormalization": Form("RMSNormalization", (0, 1)),
    "SkipSimplifiedLayerNormalization": Form("RMSNormalization", (0, 2)),
    "NhwcMaxPool": Form("MaxPool"),
    "QLinearAveragePool": Form("AveragePool", (0,), 3),
    "QLinearGlobalAveragePool": Form("GlobalAveragePool", (0,), 3),
    "QLinearReduceMean": Form("ReduceMean", (0,), 3),
    "BiasGelu": Form("Gelu"),
    "FastGelu": Form("Gelu"),
    "QLinearLeakyRelu": Form("LeakyRelu", (0,), 3),
    "QLinearSigmoid": Form("Sigmoid", (0,), 3),
    "QLinearSoftmax": Form("Softmax", (0,), 3),
    "QLinearAdd": Form("Add", (0, 3), 6),
    "QLinearMul": Form("Mul", (0, 3), 6),
    "QLinearConcat": Form("Concat", slice(2, None, 3), 0),
    "QLinearWhere": Form("Where", (0, 1, 4), 7),
}


def named(names: str) -> frozenset[str]:
    """Exactly the operators in a list that is separated by spaces."""
    return frozenset(names.split())


def with_forms(names: str) -> frozenset[str]:
    """The operators in a list that is separated by spaces, and their quantised and fused forms."""
    plain = named(names)
    return plain | {name for name, form in FORMS.items() if form.plain in plain}


# Operators that compute nothing: their first output holds values of their first input.

# The output is the input. That holds for Dropout outside training; see `drops_at_random`.
IDENTITIES = with_forms("Identity Dropout")
CASTS = with_forms("Cast CastLike")
QUANTISERS = with_forms("QuantizeLinear DequantizeLinear DynamicQuantizeLinear")
# The same numbers, up to rounding, in another type.
CONVERSIONS = CASTS | QUANTISERS
# The same elements in the same order, in another shape.
RESHAPES = with_forms("Reshape Flatten Squeeze Unsqueeze")
# Every element once and unchanged, perhaps in another place.
MOVES = IDENTITIES | RESHAPES | with_forms("Transpose")
# Every element once, unchanged up to rounding. Look through these to find what made a tensor.
PASS_THROUGH = MOVES | CONVERSIONS
# Some of the elements, or copies of them.
SLICES = with_forms("Slice Split Gather Expand")

# Layers.

CONVOLUTIONS = with_forms("Conv DeformConv")
# Products that broadcast over leading axes, as `numpy.matmul` does.
MATMULS = with_forms("MatMul")
GEMMS = with_forms("Gemm")
# Their weight is packed several numbers to a byte. The attributes K and N give its true shape.
PACKED_MATMULS = named("MatMulNBits MatMulBnb4")
LINEAR_MODELS = with_forms("LinearClassifier LinearRegressor")
RECURRENT = with_forms("LSTM GRU RNN")
# Attention as one node. See `projects_input` for the two operators that are called Attention.
ATTENTION = with_forms("Attention MultiHeadAttention GroupQueryAttention")
# Their results are long sums of products.
PRODUCTS = (
    CONVOLUTIONS | MATMULS | GEMMS | RECURRENT | ATTENTION | with_forms("ConvTranspose Einsum")
)
WINDOW_POOLS = with_forms("MaxPool AveragePool LpPool")
GLOBAL_POOLS = with_forms("GlobalMaxPool GlobalAveragePool GlobalLpPool")
POOLS = WINDOW_POOLS | GLOBAL_POOLS | with_forms("RoiAlign MaxRoiPool")
# They slide a window, and take kernel_shape, strides and pads.
WINDOWED = CONVOLUTIONS | WINDOW_POOLS | with_forms("ConvTranspose")
RESIZES = with_forms("Resize Upsample")
# Normalisations with one scale for each channel of an N×C×… tensor.
CHANNEL_NORMS = with_forms("BatchNormalization InstanceNormalization GroupNormalization")
# Normalisations over the last axes.
LAYER_NORMS = with_forms("LayerNormalization RMSNormalization")
# BERT's three embeddings, their sum and its normalisation, as one node.
FUSED_EMBEDDINGS = with_forms("EmbedLayerNormalization")
# Activation functions that work element by element.
ACTIVATIONS = with_forms(
    "Relu LeakyRelu PRelu Elu Selu Celu Gelu QuickGelu Sigmoid HardSigmoid HardSwish Swish Tanh "
    "Softplus Softsign Mish Clip"
)
SIGMOIDS = with_forms("Sigmoid HardSigmoid")
SOFTMAXES = with_forms("Softmax LogSoftmax")
# They work on N×C×…, unless `is_channels_last` says otherwise of the node.
SPATIAL = WINDOWED | POOLS | CHANNEL_NORMS | with_forms("LRN DepthToSpace SpaceToDepth GridSample")

# Arithmetic.

# The output has the shape and type of the first operand.
UNARY = with_forms(
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu "
    "HardSigmoid HardSwish Identity LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Sigmoid "
    "Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"
)
# The operands broadcast, and the output has the type of the first.
ARITHMETIC = with_forms("Add And Div Max Mean Min Mod Mul Or Pow PRelu Sub Sum Xor")
COMPARISONS = with_forms("Equal Greater GreaterOrEqual Less LessOrEqual")
BROADCASTING = ARITHMETIC | COMPARISONS | with_forms("Where")
COMMUTATIVE = with_forms("Add Mul Sum Max Min Mean And Or Xor Equal")
REDUCTIONS = with_forms(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
    "ReduceSum ReduceSumSquare"
)
ARG_REDUCTIONS = with_forms("ArgMax ArgMin")
# Their floating-point results are constant between jumps, so the derivative is zero.
STEPWISE = with_forms(
    "Bernoulli Binarizer Ceil Floor Hardmax LabelEncoder OneHotEncoder Round Sign TfIdfVectorizer "
    "TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor"
)

# What a result depends on.

# They read the shape of their input, and not its contents.
SHAPE_READERS = with_forms("Shape Size")
# The input of which an operator reads only the shape, the type or the presence.
UNREAD_INPUT = {"CastLike": 1} | dict.fromkeys(
    SHAPE_READERS
    | named("EyeLike OptionalHasElement RandomNormalLike RandomUniformLike SequenceLength"),
    0,
)
# Their inputs after the first are settings, such as a shape or a bound, and never weights.
TAKE_SETTINGS = (
    RESIZES
    | QUANTISERS
    | with_forms(
        "Clip Pad Dropout Range NonMaxSuppression OneHot STFT Reshape Slice Expand Tile Pow"
    )
)
# They make new random numbers on every run.
RANDOM_GENERATORS = with_forms("RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
RANDOM = RANDOM_GENERATORS | with_forms("Bernoulli Multinomial")
# They choose one scale for the whole batch, so a sample's result depends on the other samples.
BATCH_WIDE = named("DynamicQuantizeLinear DynamicQuantizeMatMul DynamicQuantizeLSTM")
# The size of their output depends on the contents of their input.
DATA_DEPENDENT_SIZE = with_forms("NonZero NonMaxSuppression Compress Unique")
# They hold nested graphs.
CONTROL_FLOW = with_forms("If Loop Scan SequenceMap")

# Each operator has one family. Of several families in one layer, the earliest describes the layer.
FAMILIES = {
    "attention": ATTENTION,
    "recurrent": RECURRENT,
    "conv": CONVOLUTIONS,
    "upsample": RESIZES | with_forms("ConvTranspose DepthToSpace"),
    "dense": MATMULS | GEMMS | LINEAR_MODELS | with_forms("Einsum"),
    "embedding": FUSED_EMBEDDINGS | named("GatherBlockQuantized"),
    "pool": POOLS,
    "norm": CHANNEL_NORMS | LAYER_NORMS | with_forms("LRN LpNormalization"),
    "activation": ACTIVATIONS | SOFTMAXES,
    "other": frozenset[str](),
    "arithmetic": with_forms(
        "Add Sub Mul Div Pow Neg Sqrt Erf Sum Concat Where Equal Not IsNaN Reciprocal"
    ),
    "movement": (PASS_THROUGH | SLICES | with_forms("Pad")) - named("GatherBlockQuantized"),
}
_FAMILY_OF = {op: family for family, ops in FAMILIES.items() for op in ops}

# What PyTorch calls each input of a plain operator that holds a weight.
_WEIGHTS = {
    **dict.fromkeys(named("MatMul PRelu RMSNormalization"), (None, "weight")),
    **dict.fromkeys(named("Conv ConvTranspose Gemm LayerNormalization"), (None, "weight", "bias")),
    **dict.fromkeys(named("InstanceNormalization GroupNormalization"), (None, "weight", "bias")),
    **dict.fromkeys(named("LSTM GRU RNN"), (None, "weight_ih", "weight_hh", "bias")),
    "BatchNormalization": (None, "weight", "bias", "running_mean", "running_var"),
    "DeformConv": (None, "weight", None, "bias"),
}

# The inputs of a fused attention that hold the cached keys and values.
_PASTS = {"Attention": (4, 5), "MultiHeadAttention": (6, 7), "GroupQueryAttention": (3, 4)}

# A pattern, since ONNX Runtime has many more quantised operators than `FORMS` describes.
_QUANTISED = re.compile(r"uantize|^Q[A-Z]|Integer|NBits|Bnb4|FpQ4")


def family(op_type: str) -> str:
    """The key of `FAMILIES` that an operator belongs to."""
    return _FAMILY_OF.get(op_type, "other")


def float_equivalent(op_type: str) -> str:
    """The plain operator behind a quantised or fused one. Any other is its own equivalent."""
    return FORMS[op_type].plain if op_type in FORMS else op_type


def _operand_places(node: ir.Node) -> tuple[int, ...]:
    places = FORMS[node.op_type].operands if node.op_type in FORMS else slice(None)
    return tuple(range(len(node.inputs))[places]) if isinstance(places, slice) else places


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """The input of `node` that its float equivalent would take at `index`, if it has one."""
    places = _operand_places(node)
    return input_at(node, places[index]) if index < len(places) else None


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that the node's float equivalent would take: no scales and no zero points."""
    return [x for place in _operand_places(node) if (x := input_at(node, place)) is not None]


def output_scale(op_type: str) -> int | None:
    """The input that holds the scale of a QOperator's output. The zero point follows it."""
    return FORMS[op_type].output_scale if op_type in FORMS else None


def weight_role(node: ir.Node, index: int) -> str | None:
    """The usual name of the weight at input `index`, such as "bias", if one goes there."""
    plain = "Gemm" if projects_input(node) else float_equivalent(node.op_type)
    return dict(zip(_operand_places(node), _WEIGHTS.get(plain, ()), strict=False)).get(index)


def projects_input(node: ir.Node) -> bool:
    """Whether it is ONNX Runtime's Attention, which makes its own queries, keys and values."""
    return float_equivalent(node.op_type) == "Attention" and bool(node.domain)


def past_of(present: ir.Value) -> ir.Value | None:
    """The cache that a fused attention extends into this output of it, if it takes one."""
    node = present.producer()
    if node is None or node.op_type not in ATTENTION:
        return None
    packed = (8 if node.op_type == "QAttention" else 4,)
    places = packed if projects_input(node) else _PASTS[node.op_type]
    index = node.outputs.index(present) - 1
    return input_at(node, places[index]) if 0 <= index < len(places) else None


def is_channels_last(node: ir.Node) -> bool:
    """Whether a node among `SPATIAL` works on N×…×C."""
    return node.op_type.startswith("Nhwc") or bool(attribute(node, "channels_last", 0))


def is_random(node: ir.Node) -> bool:
    """Whether a node may draw random numbers."""
    return node.op_type in RANDOM or drops_at_random(node)


def training_mode_place(node: ir.Node) -> int:
    """The input of a plain or fused Dropout that says whether it is training."""
    return 4 if "Bias" in node.op_type else 2


def drops_at_random(node: ir.Node) -> bool:
    """Whether a node is a plain or fused Dropout that is not provably outside training."""
    if not node.op_type.endswith("Dropout"):
        return False
    training = input_at(node, training_mode_place(node))
    known = None if training is None else constant_of(training)
    return training is not None and (known is None or bool(known.any()))


def is_stepwise(node: ir.Node) -> bool:
    """Whether a node is among `STEPWISE`, or is a one-class SVM, which gives only a sign."""
    is_sign = node.op_type == "SVMRegressor" and bool(attribute(node, "one_class", 0))
    return node.op_type in STEPWISE or is_sign


def is_quantised_op(op_type: str) -> bool:
    return _QUANTISED.search(op_type) is not None


def is_quantised(graph: ir.Graph) -> bool:
    return any(map(is_quantised_op, {node.op_type for node in topology.all_nodes(graph)}))


def einsum_subscripts(node: ir.Node) -> tuple[list[str], str]:
    """The subscripts of an Einsum's operands and of its result. One dot stands for an ellipsis."""
    return einsum_terms(attribute(node, "equation"))


def einsum_terms(equation: str) -> tuple[list[str], str]:
    """As `einsum_subscripts`, from the text of the equation."""
    equation = "".join(equation.split()).replace("...", ".")
    left, arrow, result = equation.partition("->")
    if not arrow:
        once = sorted(c for c in left if c.isalpha() and left.count(c) == 1)
        result = ("." if "." in left else "") + "".join(once)
    return left.split(","), result


def einsum_axes(subscripts: str, rank: int) -> str:
    """One character for each axis. Those of the ellipsis are no letters, and match from its end."""
    hidden = rank - len(subscripts.replace(".", ""))
    return subscripts.replace(".", "".join(map(chr, range(hidden, 0, -1))))
