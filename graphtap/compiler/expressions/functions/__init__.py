"""The functions that expressions call. Importing this package registers them in `FUNCTIONS`.

Each takes the builder and then the arguments of its NumPy namesake, with a `Tensor` for each
expression, and returns a `Tensor`.
"""

from graphtap.compiler.expressions.functions import (
    derivatives,
    elementwise,
    indexing,
    movement,
    neural,
    products,
    reductions,
)
from graphtap.compiler.expressions.functions.operands import FUNCTIONS

__all__ = [
    "FUNCTIONS",
    "derivatives",
    "elementwise",
    "indexing",
    "movement",
    "neural",
    "products",
    "reductions",
]
