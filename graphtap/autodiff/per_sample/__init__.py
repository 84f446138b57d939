"""Each sample's own gradient of a weight, from one backward pass.

While no node mixes samples, the ordinary walk already keeps them apart in the gradient of every
tensor that has samples. They are only summed where such a tensor meets one that all samples
share: a weight, or something made of weights. So those nodes are differentiated once more, into
*rows*: a gradient with the samples on a new first axis.

    tracing     proves which elements of each tensor belong to which sample
    splitting   takes a tensor apart by sample
    layers      the rows that dense, convolution, embedding and normalisation layers send back
    rows        the rows of any other node, and their way back to the weights
"""

from graphtap.autodiff.per_sample.rows import PerSample

__all__ = ["PerSample"]
