"""Fuzzes the MXNet readers. Anything but a GraphtapError is a finding. It needs atheris.

python -m tools.coverage.fuzz_mxnet params|symbol|model [-max_total_time=60] [other libFuzzer flags]

`params` and `symbol` mutate the bytes of a file. `model` changes the operators, attributes and
wiring of a checkpoint, and goes on to find input shapes and to lower it.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["graphtap.formats.mxnet"]):
    from graphtap.formats.mxnet.ops import RULES
    from graphtap.formats.mxnet.params import parse_params, plain_name
    from graphtap.formats.mxnet.reading import SymbolReader
    from graphtap.formats.mxnet.symbol import parse_symbol

from graphtap.errors import GraphtapError
from harness import mxnet_files

TEXTS = "0 1 -1 2 3 (2,2) (0,) (1,) () None 1e99 nan 99999999999 (-4,-3) (0,-1) True max lstm full"
KEYS = """
    kernel stride pad dilate axis axes dim shape num_filter num_group num_hidden num_outputs begin
    end step scalar reps repeats k depth start stop mode pool_type global_pool block_size scale
    output_size state_size num_layers pad_width dtype nsize __dtype__ __shape__
"""


def params(content: bytes) -> None:
    parse_params(content, "file")


def symbol(content: bytes) -> None:
    parse_symbol(content, "file")


def model(content: bytes) -> None:
    draw, document = atheris.FuzzedDataProvider(content), mxnet_files.classifier()
    weights = {plain_name(name): array for name, array in mxnet_files.WEIGHTS.items()}
    weighted, shaped = draw.ConsumeBool(), draw.ConsumeBool()
    while draw.remaining_bytes():
        node = draw.PickValueInList([raw for raw in document["nodes"] if raw["op"] != "null"])
        node["op"] = draw.PickValueInList([node["op"]] * 20 + sorted(RULES))
        for _ in range(draw.ConsumeIntInRange(0, 4)):
            node["attrs"][draw.PickValueInList(KEYS.split())] = draw.PickValueInList(TEXTS.split())
        del node["inputs"][draw.ConsumeIntInRange(0, 5) :]
    reader = SymbolReader(parse_symbol(json.dumps(document), "file"), weights if weighted else None)
    reader.read({"data": mxnet_files.IMAGES.shape} if shaped else {})


SEEDS = {
    params: [mxnet_files.MIXED, mxnet_files.params(mxnet_files.WEIGHTS)],
    symbol: [
        json.dumps(mxnet_files.classifier(key)).encode() for key in ("param", "attr", "attrs")
    ],
    model: [bytes(range(12))],
}

if __name__ == "__main__":
    targets = {target.__name__: target for target in SEEDS}
    if len(sys.argv) < 2 or sys.argv[1] not in targets:
        sys.exit(__doc__)
    target = targets[sys.argv[1]]

    def attempt(content: bytes) -> None:
        with contextlib.suppress(GraphtapError):
            target(content)

    with tempfile.TemporaryDirectory() as corpus:
        for index, seed in enumerate(SEEDS[target]):
            Path(corpus, str(index)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], attempt)
        atheris.Fuzz()
