"""Runs graphtap beside its peers, interleaved, and checks that they computed the same thing.

    python -m tools.benchmarks [NAME...] [--device cuda] [--rounds N]

It needs the `test` extra and Polygraphy, and downloads ResNet-50 and MiniLM. Linux only.
"""

from __future__ import annotations

import argparse
import compileall

from tools.benchmarks import commands, everything, large, networks, recipes, scaling, seeing
from tools.benchmarks.measuring import ROOT, hardware

BENCHMARKS = {
    "resnet": networks.resnet,
    "minilm": networks.minilm,
    "table": everything.table,
    "pooled": everything.pooled,
    "save": commands.save,
    "mxnet": commands.mxnet,
    "help": commands.help_time,
    "rewrite": scaling.rewrite,
    "diff": scaling.diff,
    "reduced": commands.reduced_memory,
    "split": commands.split_memory,
    "large": large.memory,
    "recipes": recipes.recipes,
    "saliency": seeing.saliency,
    "report": seeing.report,
}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(BENCHMARKS)}")
parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="for the networks")
parser.add_argument("--rounds", type=int, default=9)
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {', '.join(unknown)}")
# An installed package is compiled, and whole commands are timed with their imports.
compileall.compile_dir(ROOT / "graphtap", quiet=1)
print(hardware())
for name in arguments.names or BENCHMARKS:
    print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
    BENCHMARKS[name](arguments)
