"""Says what differs in a wrong step: from the graphs, the recorded weights or the error itself."""

from __future__ import annotations

import math

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.causes import (
    fused_attributes,
    indices,
    quantisation,
    recorded_weights,
    symptoms,
)
from graphtap.analysis.diff.causes.evidence import Finding, StepEvidence
from graphtap.analysis.diff.causes.graph_differences import GraphDifferences


def explain(evidence: StepEvidence) -> list[Finding]:
    """The findings for a step: the surest first, then others about the same node."""
    both_run = isinstance(evidence.a.side, ModelRun) and isinstance(evidence.b.side, ModelRun)
    if both_run and evidence.a.quantised != evidence.b.quantised:
        found = [quantisation.describe(evidence)]
    else:
        found = indices.findings(evidence) or _differences(evidence)
    kept = [finding for finding in found if finding.node is found[0].node][:3]
    kept = [finding for finding in kept if not finding.vague] or kept
    if (
        all(finding.vague for finding in kept)
        or measure.error(evidence.expected, evidence.actual) == math.inf
    ):
        symptom = symptoms.describe(evidence.expected, evidence.actual)
        kept += [Finding(symptom)] if symptom else []
    return kept


def _differences(evidence: StepEvidence) -> list[Finding]:
    """What differs in the graphs or weights, or else in the attributes of a fused operator."""
    a, b = evidence.a.side, evidence.b.side
    if isinstance(a, ModelRun) and isinstance(b, ModelRun):
        found = list(GraphDifferences(evidence, a, b).findings())
    else:
        found = list(recorded_weights.findings(evidence))
    if found and found[0].node is not None and not found[0].vague:
        return found
    return list(fused_attributes.findings(evidence)) or found
