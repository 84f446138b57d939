"""Quantising to int8, with ONNX Runtime's quantiser.

units             the nodes that can run on integers, and which do for a choice
smoothing         evens out the channels of a product's input
pieces            has the quantiser write each node's integer form once, and splices those in
base              what static and dynamic quantisation share
clipping          the harm of each range that a tensor could have
weight_scales     each output channel's scale, with a reduced range where the CPU would saturate
biases            corrects a bias for the rounding of its weight
weighted_product  gathers what those two need, for one product
fusions           keeps a default session to the choice
static            quantise pairs with calibrated ranges, and the remedies
dynamic           ranges that are taken at run time
"""
