"""Says what differs in a wrong step: from the graphs, the recorded weights or the error itself."""

from __future__ import annotations

import math
from collections.abc import Iterator

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.causes import quantisation, symptoms
from graphtap.analysis.diff.causes.evidence import Finding, StepEvidence
from graphtap.analysis.diff.causes.graph_differences import GraphDifferences
from graphtap.analysis.diff.causes.node_settings import is_weight, settings_of_node
from graphtap.analysis.diff.causes.weight_changes import nearest_change
from graphtap.analysis.diff.local_errors.steps import Segment
from graphtap.graph.facts import Array


def explain(evidence: StepEvidence) -> list[Finding]:
    """The findings for a step: the surest first, then others about the same node."""
    both_run = isinstance(evidence.a.side, ModelRun) and isinstance(evidence.b.side, ModelRun)
    if both_run and evidence.a.quantised != evidence.b.quantised:
        found = [quantisation.describe(evidence)]
    elif isinstance(evidence.a.side, ModelRun) and isinstance(evidence.b.side, ModelRun):
        found = list(GraphDifferences(evidence, evidence.a.side, evidence.b.side).findings())
    else:
        found = list(_weight_findings(evidence))
    kept = [finding for finding in found if finding.node is found[0].node][:3]
    kept = [finding for finding in kept if not finding.vague] or kept
    if (
        all(finding.vague for finding in kept)
        or measure.error(evidence.expected, evidence.actual) == math.inf
    ):
        symptom = symptoms.describe(evidence.expected, evidence.actual)
        kept += [Finding(symptom)] if symptom else []
    return kept


def _weight_findings(evidence: StepEvidence) -> Iterator[Finding]:
    """The differences between the weights of a step, where a side has no graph to compare."""

    def held(segment: Segment) -> dict[str, Array]:
        run = segment.side
        if not isinstance(run, ModelRun):
            return run.weights(segment.tensor)
        # The vectors of a normalisation that is spelled out are not the ones that a layer holds.
        nodes = (node for node in segment.nodes if node.op_type not in ("Mul", "Div", "Sub"))
        every = (item for node in nodes for item in settings_of_node(run, node).items())
        return {f"{name} {i}": x for i, (name, x) in enumerate(every) if is_weight(name, x)}

    of_a, of_b = list(held(evidence.a).values()), held(evidence.b)
    if sorted(w.size for w in of_a) != sorted(w.size for w in of_b.values()):
        # One side has folded its vectors into each other, so they cannot be compared.
        of_b = {name: weight for name, weight in of_b.items() if weight.squeeze().ndim > 1}
    for name, weight in of_b.items():
        change = nearest_change(of_a, weight)
        # Frameworks disagree on which way round a weight is stored.
        if change and not change.startswith(("is transposed", "has the same numbers")):
            yield Finding(f"the {name.split('.')[-1].split()[0]} {change}")
