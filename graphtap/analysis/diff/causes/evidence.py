"""What is known about a wrong step, and what is found to differ in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from graphtap.analysis.diff.local_errors.steps import Segment


@dataclass(frozen=True)
class Finding:
    """One difference between the sides, in words.

    `node` is B's node to blame, if one is known. `lacking` is a node of A that B leaves out.
    """

    text: str
    node: ir.Node | None = None
    lacking: ir.Node | None = None
    # Whether the difference may be just another way to compute the same result.
    vague: bool = False


@dataclass
class StepEvidence:
    """A's and B's segments of a wrong step, with their results in one layout.

    `partners` gives the group of A that each of B's sources is paired with. `values` holds A's
    tensors and B's, from runs of the step on the same sources.
    """

    a: Segment
    b: Segment
    expected: Any
    actual: Any
    partners: Mapping[str, str] = field(default_factory=dict)
    values: tuple[Mapping[str, Any], Mapping[str, Any]] = ({}, {})
    same_layout: bool = True
