"""What is wrong with the tensors of a survey."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphtap.analysis.statistics.tensors import EXPLODING, VANISHING

if TYPE_CHECKING:
    from graphtap.analysis.statistics.survey import Probe

FLOAT16_MAX = 65504
_DEAD_SHARE, _SATURATED_SHARE = 0.1, 0.25
# A healthy unit is often zero, so silence means little until it was seen this often.
_LEAST_SEEN, _LEAST_SAMPLES, _LEAST_VALUES = 64, 32, 8


@dataclass(frozen=True)
class Alert:
    """`found` has a sentence for each tensor, starting where the trouble does."""

    title: str
    grave: bool
    found: dict[str, str]


def alerts(probes: Sequence[Probe], samples: int) -> Iterator[Alert]:
    def dead(probe: Probe) -> str | None:
        units = probe.units
        if units is None or units.fired is None:
            return None
        enough = units.seen >= _LEAST_SEEN or samples >= _LEAST_SAMPLES
        if units.dead == units.fired.size >= _LEAST_VALUES or (
            enough and units.dead >= _DEAD_SHARE * units.fired.size
        ):
            data = "this input" if samples == 1 else f"all {samples:,} samples"
            return f"{units.dead:,} of {units.fired.size:,} channels stay at zero on {data}"
        return None

    # Gradients flow backwards, so their troubles start at the far end.
    back = probes[::-1]
    checks: list[tuple[str, bool, Sequence[Probe], Callable[[Probe], str | None]]] = [
        ("NaN", True, probes, lambda p: _counted(p.values.nans, "NaN")),
        ("Infinity", True, probes, lambda p: _counted(p.values.infinities, "infinite")),
        ("NaN or infinite gradients", True, back, _broken_gradient),
        ("Beyond float16's range", False, probes, _too_wide),
        ("Dead units", False, probes, dead),
        ("Saturated units", False, probes, _saturated),
        ("Exploding gradients", False, back, lambda p: _peak(p, p.grads.peak > EXPLODING)),
        ("Vanishing gradients", False, back, lambda p: _peak(p, 0 < p.grads.peak < VANISHING)),
    ]
    for title, grave, order, check in checks:
        if found := {probe.name: text for probe in order if (text := check(probe))}:
            yield Alert(title, grave, found)


def _counted(count: int, what: str) -> str | None:
    return f"{count:,} {'value is' if count == 1 else 'values are'} {what}" if count else None


def _broken_gradient(probe: Probe) -> str | None:
    return _counted(probe.grads.nans + probe.grads.infinities, "not finite in the gradient")


def _too_wide(probe: Probe) -> str | None:
    for what, spread in (("values reach", probe.values), ("gradient reaches", probe.grads)):
        if probe.is_float and spread.peak > FLOAT16_MAX:
            return f"its {what} {spread.peak:.3g}, and float16 ends at {FLOAT16_MAX}"
    return None


def _saturated(probe: Probe) -> str | None:
    units = probe.units
    if units and units.count >= _LEAST_VALUES and units.saturated >= _SATURATED_SHARE * units.count:
        return f"{units.saturated / units.count:.0%} of its values are at a bound"
    return None


def _peak(probe: Probe, shown: bool) -> str | None:
    return f"its largest gradient is {probe.grads.peak:.3g}" if shown else None
