"""Rewrites the forms that a provider refuses or gets wrong into equal ones that it runs."""

from __future__ import annotations

import onnx_ir as ir

from graphtap.engines.onnxruntime.providers import OPENVINO, Provider
from graphtap.graph.builder import Builder


def adapted(model: ir.Model, provider: Provider) -> ir.Model:
    """The model, or a clone of it that suits the provider. Its outputs keep their order."""
    if provider.name != OPENVINO:
        return model
    model = model.clone()
    _copy_inputs_that_are_outputs(Builder(model.graph))
    return model


def _copy_inputs_that_are_outputs(b: Builder) -> None:
    """OpenVINO refuses a graph with an output that no node computes."""
    for place, value in enumerate(b.root.outputs):
        if value.producer() is None:
            b.root.outputs[place] = b[value].op("Identity").value
