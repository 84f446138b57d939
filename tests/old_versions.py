"""The cases that cannot pass on the oldest versions that we allow, and why."""

from importlib.metadata import version

from packaging.version import Version

from graphtap.engines.onnxruntime.library import import_runtime

_INSTALLED = {"onnx": version("onnx"), "onnxruntime": import_runtime().__version__}
# Every case is known to pass from these versions.
_KNOWN_GOOD = {"onnx": "1.24", "onnxruntime": "1.32"}
# For each package and shortcoming, how the names of the cases start.
_SHORTCOMINGS = {
    ("onnxruntime", "lacks this opset"): [
        "test_functions_of_one_input[Swish]",
        "test_functions_of_several_inputs[Mod-inputs5",
        "test_movement[SpaceToDepth1]",
        "test_movement[TensorScatter",
        "test_normalisations[RMSNormalization",
        "test_running_totals[",
    ],
    ("onnxruntime", "cannot cast int4"): [
        "test_the_first_position_of_a_narrow_type_is_taken[plain-int4]",
        "test_the_first_position_of_a_narrow_type_is_taken[products-int4]",
        "test_the_first_position_of_a_narrow_type_is_taken[arrays-int4]",
        "test_types_that_numpy_lacks_go_in_and_come_out[int4]",
        "test_types_that_numpy_lacks_go_in_and_come_out[uint4]",
    ],
    ("onnxruntime", "has no Cos in float64"): [
        "test_functions_of_one_input[Sin]",
        "test_a_ufunc_on_each_type_and_on_special_values[cos]",
        "test_a_ufunc_on_each_type_and_on_special_values[tan]",
    ],
    ("onnxruntime", "fails on empty tensors"): [
        "test_a_faulty_form_matches_the_cpu[openvino-MatMul of no rows",
        "test_broadcasting[shapes4",
        "test_einsum[ij,jk->ik-shapes19]",
        "test_matmul[[(0, 2, 3),",
        "test_matmul[[(2, 0),",
        "test_matmul[[(2, 0, 3),",
        "test_normalisations[LayerNormalization-inputs3",
    ],
    ("onnxruntime", "cannot run this form of the operator"): [
        "test_a_faulty_form_matches_the_cpu[openvino-DFT real inverse",
        "test_a_formula_gives_what_numpy_gives[np.einsum('bIj->jI', x)",
        "test_normalisations[LayerNormalization-inputs2",
    ],
    ("onnxruntime", "reads past a complex signal on the CPU, which is the reference"): [
        "test_a_faulty_form_matches_the_cpu[openvino-STFT complex",
    ],
    ("onnxruntime", "takes a reduction over no axes for a copy"): [
        "test_reductions[x4-axes4-attrs4-L1]",
        "test_reductions[x4-axes4-attrs4-LogSum]",
        "test_reductions[x4-axes4-attrs4-SumSquare]",
    ],
    ("onnx", "does not know this operator"): ["test_swiglu"],
    ("onnx", "has no float64 reference for this operator"): [
        "test_a_standard_function_is_differentiated_through_its_body[MeanVarianceNormalization",
        "test_movement[OneHot]",
        "test_movement[ReverseSequence1]",
        "test_normalisations[MeanVarianceNormalization",
    ],
}
_REASONS = {
    tuple(names): f"{package} {_INSTALLED[package]} {fault}; {_KNOWN_GOOD[package]} is enough"
    for (package, fault), names in _SHORTCOMINGS.items()
    if Version(_INSTALLED[package]) < Version(_KNOWN_GOOD[package])
}


def reason_to_skip(name):
    return next((reason for starts, reason in _REASONS.items() if name.startswith(starts)), None)
