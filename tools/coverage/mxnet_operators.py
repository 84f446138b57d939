"""Prints the MXNet operators that are lowered, and how far the two engines are apart.

python -m tools.coverage.mxnet_operators operators [COUNTS.tsv]
python -m tools.coverage.mxnet_operators errors [PREFIX...]

COUNTS has the columns op and graphs. `errors` needs mxnet, and by default takes the Gluon zoo.
"""

import csv
import sys
from pathlib import Path

from graphtap.formats.mxnet.catalogue import ALIASES
from graphtap.formats.mxnet.ops import RULES

# One network of each family, with the side of its input.
ZOO = {
    "alexnet": 64,
    "densenet121": 224,
    "inceptionv3": 75,
    "mobilenet0.25": 64,
    "mobilenetv2_0.25": 64,
    "resnet18_v1": 64,
    "resnet18_v2": 64,
    "squeezenet1.1": 224,
    "vgg11_bn": 32,
}


def operators(paths: list[str]) -> None:
    aliases = [alias for alias, op in ALIASES.items() if op in RULES]
    print(f"{len(RULES)} operators are lowered, with {len(aliases)} aliases:")
    print(" ".join(sorted(RULES, key=str.lower)))
    for path in paths:
        rows = csv.DictReader(Path(path).read_text().splitlines(), delimiter="\t")
        counts = {row["op"]: int(row["graphs"]) for row in rows}
        left = [op for op in counts if ALIASES.get(op, op) not in RULES]
        print(f"\n{len(counts) - len(left)} of the {len(counts)} in {path}. The others:")
        print(", ".join(f"{op} ({counts[op]} graphs)" for op in left))


def errors(prefixes: list[str]) -> None:
    from harness.mxnet_networks import checkpoint, distances, seeded, vision

    print("| Network | Values | Gradients | Across a kink |\n| --- | --- | --- | --- |")
    for name in prefixes or ZOO:
        if name in ZOO:
            block = vision.get_model(name)
            # Inception's last pool needs 299 pixels, at which every input meets some kink.
            block = block.features[:-2] if name == "inceptionv3" else block
            network = seeded(block, (1, 3, ZOO[name], ZOO[name]))
        else:
            network = checkpoint(name)
        values, grads = zip(*distances(*network), strict=True)
        across = f"{max(grads[:-1])[0]:.0e}" if grads[:-1] else ""
        print(f"| {name} | {max(values)[0]:.0e} | {grads[-1][0]:.0e} | {across} |", flush=True)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (operators, errors)}
    if len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    tasks[sys.argv[1]](sys.argv[2:])
