"""What MXNet calls its operators, and their outputs."""

from __future__ import annotations

from graphtap.formats.mxnet.attributes import Attributes, NodeError

# An operator's name in MXNet 1.9, then its aliases and its names in older versions.
_ALIASES = """
Activation _npx_activation
BatchNorm CuDNNBatchNorm _npx_batch_norm
BlockGrad stop_gradient
CTCLoss ctc_loss _contrib_CTCLoss _contrib_ctc_loss
Cast cast _npi_cast _npx_cast
Concat concat
Convolution _npx_convolution
Deconvolution _npx_deconvolution
Dropout _npx_dropout
Embedding _npx_embedding
Flatten flatten _npx_batch_flatten
FullyConnected _npx_fully_connected
LayerNorm _npx_layer_norm
LeakyReLU _npx_leaky_relu
Pad pad
Pooling _npx_pooling
RNN _npx_rnn
Reshape reshape
SequenceMask _npx_sequence_mask
SliceChannel split
SoftmaxOutput Softmax
SwapAxis swapaxes _npi_swapaxes
_contrib_MultiBoxDetection MultiBoxDetection
_contrib_MultiBoxPrior MultiBoxPrior
_contrib_MultiBoxTarget MultiBoxTarget
_contrib_box_nms _contrib_box_non_maximum_suppression
_copy identity
_linalg_gemm2 linalg_gemm2
add_n ElementWiseSum
broadcast_add broadcast_plus
broadcast_axis broadcast_axes
broadcast_sub broadcast_minus
elemwise_add _Plus _add _plus _grad_add
elemwise_div _Div _div
elemwise_mul _Mul _mul
elemwise_sub _Minus _minus _sub
log_softmax _npx_log_softmax
max max_axis
min min_axis
pick choose_element_0index
reverse flip
slice crop
softmax _npx_softmax
sum sum_axis
_equal _Equal
_greater _Greater
_greater_equal _Greater_Equal
_hypot _Hypot
_lesser _Lesser
_lesser_equal _Lesser_Equal
_logical_and _Logical_And
_logical_or _Logical_Or
_logical_xor _Logical_Xor
_maximum _Maximum
_minimum _Minimum
_mod _Mod
_not_equal _Not_Equal
_power _Power
"""
_WITH_SCALAR = (
    "Plus Minus RMinus Mul Div RDiv Mod RMod Power RPower Maximum Minimum Hypot Equal Not_Equal "
    "Greater Greater_Equal Lesser Lesser_Equal Logical_And Logical_Or Logical_Xor"
)
ALIASES = {
    **{alias: row[0] for row in map(str.split, _ALIASES.splitlines()) for alias in row[1:]},
    **{f"_{op.replace('_', '')}Scalar": f"_{op.lower()}_scalar" for op in _WITH_SCALAR.split()},
}

BATCH_NORMS = ("BatchNorm", "BatchNorm_v1", "_contrib_SyncBatchNorm", "_contrib_BatchNormWithReLU")
# They read a label only to inject their own gradient.
OUTPUT_LAYERS = (
    *("SoftmaxOutput", "SVMOutput", "LinearRegressionOutput"),
    *("LogisticRegressionOutput", "MAERegressionOutput"),
)
LOSSES = ("MakeLoss", "make_loss")
_MOST_OUTPUTS = 10_000


def output_names(op: str, attrs: Attributes) -> list[str]:
    """The suffixes of the outputs that `get_internals` lists."""
    match op:
        case "SliceChannel":
            return numbered(attrs.integer("num_outputs", least=1))
        case "_split_v2" | "amp_multicast" | "_foreach" | "_while_loop" | "_cond":
            count = attrs.integer("num_outputs", 0) or attrs.integer("sections", 0)
            count = count or len(attrs.integers("indices"))
            return numbered(count) if count > 1 else ["output"]
        case "topk":
            kind = attrs.choice("ret_typ", "indices value mask both")
            return {"value": numbered(1), "both": numbered(2)}.get(kind, ["output"])
        case "sort" | "CTCLoss" | "_contrib_box_nms":
            return numbered(1)
        case "moments":
            return numbered(2)
        case "make_loss":
            return ["loss"]
        case "RNN" if attrs.flag("state_outputs"):
            lstm = attrs.choice("mode", "lstm gru rnn_relu rnn_tanh", required=True) == "lstm"
            return ["output", "state_output", "statecell_output"][: 2 + lstm]
        case "_contrib_MultiBoxTarget":
            return ["loc_target", "loc_mask", "cls_target"]
        case "_contrib_Proposal" | "_contrib_MultiProposal" if attrs.flag("output_score"):
            return ["output", "score"]
    if attrs.flag("output_mean_var"):
        return ["output", "mean", "var" if op in BATCH_NORMS else "std"]
    return ["output"]


def numbered(count: int) -> list[str]:
    if count > _MOST_OUTPUTS:
        raise NodeError(f"declares {count:,} outputs")
    return [f"output{index}" for index in range(count)]
