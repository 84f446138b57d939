"""Seeded random graphs, each computed in NumPy while it is built."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import graphtap as gt
from harness.onnx_models import build, relative_error, run_plain
from tests.test_node_cases import check_facts

NAMES = ["t{}", "a/b.{}", "/s/t.{}/Op_output_0", "w[{}]", "x*{}?", " {}", "ü:{}", "{}"]


class RandomGraph:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights = [], {}
        self.values = {"x": self.normal(2, 5, 4)}

    def normal(self, *shape):
        return np.asarray(self.random.standard_normal(shape), np.float32)

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def add(self, op, inputs, value, /, **attrs):
        name = self.pick(NAMES).format(len(self.values))
        label = self.pick(["", "same", f"scope{len(self.nodes) // 3}/{op}"])
        self.nodes.append(helper.make_node(op, inputs, [name], label, **attrs))
        self.values[name] = np.asarray(value)
        return name

    def constant(self, array):
        array = np.asarray(array)
        if self.random.random() < 0.5:
            return self.add("Constant", [], array, value=numpy_helper.from_array(array))
        self.weights[f"k{len(self.weights)}"] = array
        return f"k{len(self.weights) - 1}"

    def step(self, name):
        x, k = self.values[name], self.constant
        axis = int(self.random.integers(-x.ndim, x.ndim))
        match self.random.integers(13):
            case 0:
                op, f = self.pick([("Tanh", np.tanh), ("Neg", np.negative), ("Identity", np.copy)])
                return self.add(op, [name], f(x))
            case 1:
                return self.add("Relu", [name], np.maximum(x, 0))
            case 2:
                w = self.normal(x.shape[-1], 4) / 2
                product = self.add("MatMul", [name, k(w)], x @ w)
                return self.add("Add", [product, k(w[0])], x @ w + w[0])
            case 3:
                other = self.pick([n for n in self.data if self.values[n].shape == x.shape])
                op, f = self.pick([("Add", np.add), ("Max", np.maximum)])
                return self.add(op, [name, other], f(x, self.values[other]))
            case 4:
                perm = self.random.permutation(x.ndim).tolist()
                return self.add("Transpose", [name], x.transpose(perm), perm=perm)
            case 5:
                mean = self.add("ReduceMean", [name, k([axis])], x.mean(axis, keepdims=True))
                return self.add("Sub", [name, mean], x - self.values[mean])
            case 6 if x.size < 500:
                return self.add("Concat", [name, name], np.concatenate([x, x], axis), axis=axis)
            case 7:
                first, last = (
                    self.pick([0, 1, -2, -1]),
                    self.pick([2, -1, 100, 2**63 - 1, -(2**63)]),
                )
                step = self.pick([1, 2, -1])
                part = x.swapaxes(0, axis)[first:last:step].swapaxes(0, axis)
                if (part.size and last < 2**62) or (part.size and step > 0):
                    return self.add(
                        "Slice", [name, k([first]), k([last]), k([axis]), k([step])], part
                    )
            case 8:
                shape = self.add("Shape", [name], x.shape)
                rows = self.add("Gather", [shape, k([0])], x.shape[:1])
                target = self.add("Concat", [rows, k([1, -1])], [len(x), 1, -1], axis=0)
                return self.add("Reshape", [name, target], x.reshape(len(x), 1, -1))
            case 9:
                e = np.exp(x - x.max(axis, keepdims=True))
                return self.add("Softmax", [name], e / e.sum(axis, keepdims=True), axis=axis)
            case 10:
                w = self.normal(3, x.shape[1], 1) / 2
                y = np.einsum("nct,oc->not", x, w[..., 0])
                conv = self.add("Conv", [name, k(w)], y)
                bias = self.normal(3, 1)
                return self.add("Add", [conv, k(bias)], y + bias)
            case 11:
                pads = self.random.integers(0, 2, (x.ndim, 2))
                return self.add("Pad", [name, k(pads.T.ravel())], np.pad(x, pads))
        scale = self.normal()
        return self.add("Mul", [name, k(scale)], x * scale)

    def model(self):
        self.data = ["x"]
        for _ in range(self.random.integers(3, 14)):
            self.data.append(self.step(self.pick(self.data[-3:])))
        order = self.random.permutation(len(self.nodes)) if self.random.random() < 0.3 else None
        nodes = self.nodes if order is None else [self.nodes[i] for i in order]
        shape = self.pick([["N", "T", 4], [2, 5, 4], [None, None, None], None])
        return build(nodes, {"x": shape}, self.data[-1:], self.weights)


def close(found, expected):
    return found.shape == expected.shape and np.allclose(found, expected, 1e-4, 1e-5)


@pytest.mark.parametrize("seed", range(150))
def test_any_selection_gives_numpys_values_and_the_plain_output(seed):
    graph = RandomGraph(seed)
    proto, feeds = graph.model(), {"x": graph.values["x"]}
    model = gt.load(proto)
    everything = model.tap()(feeds)
    assert everything.values.keys() == graph.values.keys()
    check_facts(model, everything, feeds)
    some = [name for name in graph.values if graph.random.random() < 0.25] or ["x"]
    for result in (everything, model.tap(some)(feeds), model.tap(some, outputs=False)(feeds)):
        assert result is everything or set(result.values) == set(some)
        assert all(close(found, graph.values[name]) for name, found in result.values.items())
    for node in proto.graph.node:
        node.name = ""
    ((name, plain),) = run_plain(proto, feeds).items()
    found = everything.outputs[name]
    assert relative_error(found, plain) < 1e-5 or abs(plain).max() < 1e-6
