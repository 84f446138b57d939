"""Plants the bugs of a port in any ONNX model, and scrambles its names."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from harness.onnx_models import run_plain

BUGS = {}


def bug(*operators):
    """Registers a function that changes a node in place, and says whether it could."""

    def register(plant):
        BUGS[plant.__name__] = operators, plant
        return plant

    return register


class Site:
    """A node, with ways to read and change it."""

    def __init__(self, graph, node, random):
        self.graph, self.node, self.random = graph, node, random

    def get(self, name, default=None):
        found = (helper.get_attribute_value(a) for a in self.node.attribute if a.name == name)
        return next(found, default)

    def set(self, **attributes):
        """Set attributes of the node. None removes one."""
        kept = [a for a in self.node.attribute if a.name not in attributes]
        kept += [helper.make_attribute(k, v) for k, v in attributes.items() if v is not None]
        del self.node.attribute[:]
        self.node.attribute.extend(kept)
        return True

    def become(self, operator, inputs=None, **attributes):
        self.node.op_type = operator
        del self.node.attribute[:]
        if inputs is not None:
            self.node.input[:] = inputs
        return self.set(**attributes)

    def constant(self, index):
        name = self.node.input[index] if index < len(self.node.input) else None
        for node in reversed(self.graph.node):
            if name in node.output and node.op_type == "Identity":
                name = node.input[0]
            elif name in node.output and node.op_type == "Constant":
                return (
                    numpy_helper.to_array(node.attribute[0].t)
                    if node.attribute[0].t.data_type
                    else None
                )
        return next(
            (numpy_helper.to_array(t) for t in self.graph.initializer if t.name == name), None
        )

    def change(self, change, wanted, indices=(1, 0)):
        """Gives this node alone a changed copy of a constant input."""
        for index in indices:
            old = self.constant(index)
            if old is not None and old.dtype == np.float32 and wanted(old):
                self.node.input[index] = name = f"{self.node.output[0]}/planted{index}"
                new = np.asarray(change(old), np.float32)
                self.graph.initializer.append(numpy_helper.from_array(new, name))
                return True
        return False

    @property
    def joins_data(self):
        return len(self.node.input) == 2 and self.constant(0) is None and self.constant(1) is None


WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm")
ACTIVATIONS = {"Relu": "LeakyRelu", "Sigmoid": "HardSigmoid", "Tanh": "Softsign", "Erf": "Tanh"}


def is_matrix(weight):
    return weight.ndim > 1 and weight.size > 8


@bug("BatchNormalization", "LayerNormalization", "InstanceNormalization", "Add")
def epsilon(site):
    if site.node.op_type == "Add":
        return site.change(lambda _: 1e-3, lambda x: x.size == 1 and 0 < x.item() < 1e-4)
    return site.set(epsilon=1e-3 if site.get("epsilon", 1e-5) > 1e-7 else 1e-5)


@bug("Conv", "MaxPool", "AveragePool")
def padding(site):
    begin, end = np.split(np.array(site.get("pads", [0, 0])), 2)
    return begin.any() and site.set(pads=(*(0 * begin).tolist(), *(begin + end).tolist()))


@bug("Conv")
def dilation(site):
    pads = site.get("pads", [0])
    plain = set(pads) == set(site.get("dilations", [1])) == {1}
    return plain and site.set(pads=[2] * len(pads), dilations=[2] * (len(pads) // 2))


@bug("Softmax")
def softmax_axis(site):
    return site.set(axis=-2)


@bug("Resize")
def resize_mode(site):
    if site.get("mode") == b"linear" and site.random.integers(2):
        return site.set(coordinate_transformation_mode="align_corners")
    return site.set(mode="nearest" if site.get("mode") == b"linear" else "linear")


@bug(*ACTIVATIONS, "Gelu")
def activation(site):
    if site.node.op_type == "Gelu":
        return site.set(approximate="none" if site.get("approximate") == b"tanh" else "tanh")
    return site.become(ACTIVATIONS[site.node.op_type])


@bug("Relu", "Tanh", "Clip", "Gelu", "LayerNormalization", "BatchNormalization")
def missing_step(site):
    return site.become("Identity", site.node.input[:1])


@bug("MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean")
def pooling(site):
    other = {"GlobalAveragePool": "GlobalMaxPool", "ReduceMean": "ReduceMax"}.get(site.node.op_type)
    if other is None and site.node.op_type == "AveragePool":
        return site.set(count_include_pad=1 - site.get("count_include_pad", 0))
    site.node.op_type = other or "AveragePool"
    return site.set(dilations=None, storage_order=None)


@bug(*WEIGHTED)
def transposed_weight(site):
    return site.change(
        lambda w: w.swapaxes(-1, -2), lambda w: is_matrix(w) and w.shape[-1] == w.shape[-2] > 1
    )


@bug("Conv", "ConvTranspose")
def flipped_kernel(site):
    return site.change(lambda w: np.flip(w, range(2, w.ndim)), lambda w: w.shape[-1] > 1)


@bug(*WEIGHTED, "Gather")
def scaled_weight(site):
    return site.change(lambda w: w * site.random.choice([0.5, 1.001, 1.05]), is_matrix)


@bug(*WEIGHTED)
def rounded_weight(site):
    return site.change(lambda w: w.astype(np.float16), is_matrix)


@bug(*WEIGHTED)
def unloaded_weight(site):
    return site.change(lambda w: site.random.normal(0, w.std(), w.shape), is_matrix)


@bug("Conv", "Gemm", "Add", "LayerNormalization")
def lost_bias(site):
    indices = (0, 1) if site.node.op_type == "Add" else (2,)
    return site.change(np.zeros_like, lambda b: b.ndim == 1 and b.size > 1, indices)


@bug("Mul", "Div", "Pow", "Clip")
def constant(site):
    return site.change(
        lambda c: c * 2, lambda c: c.size == 1 and 0 < abs(c.item()) < 100, (2, 1, 0)
    )


@bug("Add", "Mul")
def operator(site):
    return site.become({"Add": "Sub", "Mul": "Add"}[site.node.op_type])


@bug("Add")
def lost_residual(site):
    return site.joins_data and site.become("Identity", [site.node.input[site.random.integers(2)]])


@bug("Concat", "Sub", "Div")
def swapped_inputs(site):
    site.node.input.reverse()
    return True


@bug("Transpose")
def permutation(site):
    return site.set(perm=site.random.permutation(site.get("perm")).tolist())


@bug("Add", "Conv", "MatMul", "Mul")
def wrong_input(site):
    """Makes a node read a tensor from before an activation or a normalisation."""
    index = site.random.integers(len(site.node.input))
    for node in site.graph.node:
        if site.node.input[index] in node.output and (
            node.op_type == "Relu" or "Norm" in node.op_type
        ):
            site.node.input[index] = node.input[0]
            return True
    return False


def plant(model, kind, inputs, random, spared=()):
    """A copy with one bug that moves the outputs, and its node's name. None if it has no place."""
    operators, change = BUGS[kind]
    before = run_plain(model, inputs, optimise=False)
    data = _on_data(model.graph)
    places = [
        i for i, n in enumerate(model.graph.node) if n.op_type in operators and n.output[0] in data
    ]
    for place in random.permutation(places):
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        del copy.graph.value_info[:]
        node = copy.graph.node[place]
        if node.name in spared or not change(Site(copy.graph, node, random)):
            continue
        try:
            after = run_plain(copy, inputs, optimise=False)
        except Exception:
            continue
        if any(not np.array_equal(before[name], after[name]) for name in before):
            return copy, node.name
    return None


def _on_data(graph):
    """The tensors that depend on the values of inputs, or on a table of weights."""
    found = {value.name for value in graph.input}
    tables = {t.name for t in graph.initializer if t.data_type == 1 and len(t.dims) > 1}
    for node in graph.node:
        looks_up = node.op_type == "Gather" and node.input[0] in tables and node.input[1] in found
        if node.op_type != "Shape" and (looks_up or found.intersection(node.input)):
            found.update(node.output)
    return found


def scrambled(model, random):
    """A copy with random inner names and another order of nodes, and each node's new name."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    names = {value.name: value.name for value in (*graph.input, *graph.output)} | {"": ""}

    def new(name):
        return names.setdefault(name, f"t{random.integers(2**48):x}")

    del graph.value_info[:]
    for tensor in graph.initializer:
        tensor.name = new(tensor.name)
    nodes = {}
    for node in graph.node:
        nodes[node.name] = node.name = f"n{random.integers(2**48):x}"
        node.input[:], node.output[:] = list(map(new, node.input)), list(map(new, node.output))
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    # Each node runs a random while after the last of its inputs.
    ready, times = {}, []
    for node in graph.node:
        times.append(
            max((ready.get(name, 0) for name in node.input), default=0) + 1e-6 + random.random()
        )
        ready.update(dict.fromkeys(filter(None, node.output), times[-1]))
    ordered = [graph.node[i] for i in np.argsort(times)]
    del graph.node[:]
    graph.node.extend(ordered)
    return copy, nodes
