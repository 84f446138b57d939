"""Builds the MXNet checkpoint in models/. It needs no MXNet."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from graphtap.formats.mxnet.symbol import parse_symbol
from graphtap.formats.mxnet.writing import SymbolWriter, params_chunks

MODELS = Path(__file__).resolve().parents[2] / "models"
WEIGHTS = {"w0": 2, "w1": -3, "w2": -3}


def neuron() -> str:
    """1 / (1 + exp(-(w0*x0 + w1*x1 + w2))), one step to a node."""
    w = SymbolWriter()
    x0, x1, w0, w1, w2 = (w.variable(n, {"__shape__": "(1,)"}) for n in ("x0", "x1", *WEIGHTS))
    products = w.add("broadcast_mul", "w0x0", w0, x0), w.add("broadcast_mul", "w1x1", w1, x1)
    z = w.add("broadcast_add", "z", w.add("elemwise_add", "dot", *products), w2)
    e = w.add("exp", "e", w.add("negative", "minus_z", z))
    y = w.add("reciprocal", "y", w.add("_plus_scalar", "denominator", e, scalar=1))
    return json.dumps(json.loads(w.json([y])), indent=1) + "\n"


if __name__ == "__main__":
    text = neuron()
    arrays = {name: np.array([weight], np.float32) for name, weight in WEIGHTS.items()}
    (MODELS / "neuron-symbol.json").write_text(text)
    chunks = params_chunks(parse_symbol(text, "the neuron"), arrays)
    (MODELS / "neuron-0000.params").write_bytes(b"".join(chunks))
