"""Opens each kind of tap on CUDA, and prints the notes on work that has fallen back to the CPU."""

import sys

import graphtap as gt
from graphtap.engines.onnxruntime.providers import CUDA
from graphtap.plan import REDUCTIONS
from graphtap.support.notes import NoteKind, of_kind

TAPS = {
    "values": {},
    "gradients, also of weights": {"grad": True, "grad_parameters": "*"},
    "cross-entropy": {"select": [], "grad": gt.CrossEntropy(), "grad_parameters": "*"},
    **{f"gradients, {how}": {"grad": True, "reduce": how} for how in REDUCTIONS},
}

fallen_back = False
for path in sys.argv[1:]:
    model = gt.load(path, device="cuda")
    print(path)
    for title, options in TAPS.items():
        tap = model.tap(**options)
        providers = list(tap.placement.values())
        notes = of_kind(tap.runner.program.device_notes, NoteKind.FALLBACK)
        fallen_back |= bool(notes)
        print(
            f"  {title}: {providers.count(CUDA):,} of {len(providers):,} nodes on CUDA.",
            *notes,
            flush=True,
        )
sys.exit(fallen_back)
