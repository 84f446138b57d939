"""Quantising to int8, with ONNX Runtime's quantiser.

units     the nodes that can run on integers, and which do for a choice
pieces    has the quantiser write each node's integer form once, and splices those into a graph
base      what static and dynamic quantisation share
biases    corrects a bias for the rounding of its weight
clipping  the harm of each range that a tensor could have
static    quantise pairs with calibrated ranges, and the remedies
dynamic   ranges that are taken at run time
"""
