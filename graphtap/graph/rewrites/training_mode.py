"""Turns off the dropouts and batch normalisations that an exporter left in training mode."""

from __future__ import annotations

import onnx_ir as ir

from graphtap.errors import listing
from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import attribute
from graphtap.graph.topology import name_of
from graphtap.support.notes import Note, NoteKind


def for_inference(model: ir.Model) -> tuple[ir.Model, list[str]]:
    """A clone with training mode off, or `model` itself if nothing changes, and notes on that."""
    training = [node for node in topology.all_nodes(model.graph) if _is_training(node)]
    # A graph that reads the new running statistics is a training step, and is meant to be one.
    kept = [name_of(node) for node in training if _gives_statistics(node)]
    changed = [name_of(node) for node in training if not _gives_statistics(node)]
    notes: list[str] = []
    if kept:
        notes.append(
            f"Training mode stays on at {listing(kept, 3)}, since the model reads the updated "
            "statistics. Each sample's values there depend on the rest of its batch."
        )
    if not changed:
        return model, notes
    model = model.clone()
    for node in list(topology.all_nodes(model.graph)):
        if node.name in changed:
            _turn_off(node)
    note = (
        f"Training mode is turned off at {listing(changed, 3)}: dropout drops nothing, and batch "
        "normalisation uses its stored statistics."
    )
    return model, [*notes, Note(note, NoteKind.MODE)]


def _is_training(node: ir.Node) -> bool:
    if (node.domain, node.op_type) == ("", "BatchNormalization"):
        return bool(attribute(node, "training_mode", len(topology.outputs_of(node)) > 1))
    if (node.domain, node.op_type) == ("", "Dropout") and _has_is_test(node):
        return not attribute(node, "is_test", 0)
    return node.domain in ("", "com.microsoft") and operators.drops_at_random(node)


def _has_is_test(node: ir.Node) -> bool:
    """Whether the node is from before opset 7, when training was the default."""
    return topology.graph_of(node).opset_imports.get("", 7) < 7


def _gives_statistics(node: ir.Node) -> bool:
    statistics = node.outputs[1:] if node.op_type == "BatchNormalization" else ()
    return any(value.uses() or value.is_graph_output() for value in statistics)


def _turn_off(node: ir.Node) -> None:
    if _has_is_test(node):
        node.attributes["is_test"] = ir.AttrInt64("is_test", 1)
    if node.op_type != "BatchNormalization":
        node.resize_inputs(min(len(node.inputs), operators.training_mode_place(node)))
        return
    node.attributes.pop("training_mode", None)
    # The means and variances can still be selected. They are now the stored ones.
    for place, old in enumerate(node.outputs[1:]):
        if old.name:
            copy = ir.Node(
                "", "Identity", [node.inputs[3 + place % 2]], name=f"{node.name}/{place}"
            )
            copy.outputs[0].name = old.name
            facts.copy_facts(old, copy.outputs[0])
            topology.graph_of(node).insert_after(node, copy)
    node.resize_outputs(1)
