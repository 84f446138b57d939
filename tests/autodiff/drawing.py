"""Checks an operator on shapes and attributes that are drawn at random, or against PyTorch."""

import numpy as np
import torch

from harness.finite_differences import NEWEST_OPSET, VARIANTS, NotRunnable, check_op, gradients
from harness.onnx_models import randn, relative_error


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def int(self, low, high):
        """From `low` to `high`, both included."""
        return int(self.rng.integers(low, high + 1))

    def ints(self, low, high, count):
        return [self.int(low, high) for _ in range(count)]

    def pick(self, *options):
        return options[self.int(0, len(options) - 1)]

    def maybe(self, value):
        return self.pick(value, None)

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def uniform(self, low, high, *shape):
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def distinct(self, *shape):
        """Numbers so far apart that a small step never changes which is the largest."""
        count = int(np.prod(shape))
        return ((self.rng.permutation(count) - count // 2 + 0.5) / 8).reshape(shape).astype("f")


def case(op_type, *inputs, **options):
    # The runtime's DFT crashes on a last input that is named "".
    while inputs[-1] is None:
        inputs = inputs[:-1]
    return op_type, inputs, {name: value for name, value in options.items() if value is not None}


def check_drawn(make, seed):
    """Check the first case from `make(draw)` that runs. Seeds take turns at variants."""
    draw = Draw(seed)
    for attempt in range(50):
        op_type, inputs, options = make(draw)
        # A rule's own operators need kernels at the newest opset too. Some forward ones have none.
        opset = NEWEST_OPSET if seed % 2 and attempt < 10 else 21
        usual = {"variants": VARIANTS[seed % 3 :: 3], "opset": opset}
        try:
            check_op(op_type, *inputs, **usual | options)
        except NotRunnable:
            continue
        except Exception as error:
            shown = [x if x is None or x.size < 5 else x.shape for x in inputs]
            error.add_note(f"{op_type} {shown} {options}")
            raise
        return
    raise AssertionError("the runtime ran none of the cases")


def by_torch(function, cotangent, *arrays):
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    return torch.autograd.grad(function(*leaves), leaves, torch.tensor(cotangent).double())


def check_against(function, op_type, *inputs, count=1, **options):
    """Compare the gradients of the first `count` inputs with those of a PyTorch function."""
    cotangent = randn(*function(*map(torch.tensor, inputs[:count])).shape, seed=7)
    found = gradients(op_type, *inputs, cotangent=cotangent, **options)
    expected = by_torch(function, cotangent, *inputs[:count])
    assert max(map(relative_error, found, expected)) < 1e-5
