"""How often `gt.diff` names exactly the node that a bug was planted in.

Each architecture is built small, with random weights, and exported by both of PyTorch's exporters.
B has all its inner names scrambled. In half of the cases it comes from the other exporter than A.
"""

from __future__ import annotations

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import graphtap as gt
from harness.planting import BUGS, plant, scrambled

TEXT = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"intermediate_size": 32, "max_position_embeddings": 32}
IMAGE = {"image_size": 32, "patch_size": 8}
# The `model_type` of transformers, with the settings that make it small.
ARCHITECTURES = {
    "cnn": {},
    "transformer": {},
    "bert": TEXT,
    "llama": TEXT | {"num_key_value_heads": 1, "use_cache": False},
    "mobilenet_v2": {"image_size": 32, "depth_multiplier": 0.15, "initializer_range": 0.25},
    "segformer": {
        "num_encoder_blocks": 2,
        "depths": [1, 1],
        "hidden_sizes": [8, 16],
        "num_attention_heads": [1, 2],
        "sr_ratios": [2, 1],
    },
    "gpt2": TEXT | {"use_cache": False},
    "vit": TEXT | IMAGE,
    "convnext": {"image_size": 32, "num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 2]},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]},
    "regnet": {"embedding_size": 8, "hidden_sizes": [16, 16], "depths": [1, 2], "groups_width": 8},
    "gpt_neox": TEXT | {"use_cache": False},
    "mpnet": TEXT,
    "poolformer": {"num_encoder_blocks": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
}


def exports(name: str, folder: Path) -> tuple[list[onnx.ModelProto], dict[str, np.ndarray]]:
    paths = [folder / f"{name}{suffix}" for suffix in ("_old.onnx", "_new.onnx", ".npz")]
    if not paths[2].exists():
        from harness import port_networks

        module, inputs = build(name)
        for path, dynamo in zip(paths, (False, True), strict=False):
            onnx.save(port_networks.export(module, inputs, dynamo), path)
        np.savez(paths[2], **port_networks.arrays(inputs))
    return [onnx.load(path) for path in paths[:2]], dict(np.load(paths[2]))


def build(name: str):
    import torch
    import transformers

    from harness import port_networks

    if not ARCHITECTURES[name]:
        return port_networks.network(name)

    class FirstOutput(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x, mask=None):
            return self.inner(x, **({} if mask is None else {"attention_mask": mask}))[0]

    torch.manual_seed(0)
    settings = {"initializer_range": 0.2} | ARCHITECTURES[name]
    inner = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(name, **settings), attn_implementation="eager"
    )
    text = inner.main_input_name == "input_ids"
    inputs = port_networks.tokens() if text else {"x": torch.randn(2, 3, 32, 32)}
    return port_networks.unsettle(FirstOutput(inner)), inputs


def trial(models, inputs, kinds, random):
    """Whether the culprits are the planted nodes and no others. None if a bug has no place."""
    sides = random.integers(2, size=2)
    a, b, planted = models[sides[0]], models[sides[1]], []
    for kind in kinds:
        if (found := plant(b, kind, inputs, random, planted)) is None:
            return None
        b, planted = found[0], [*planted, found[1]]
    b, names = scrambled(b, random)
    found = gt.diff(a, b, inputs)
    old = {new: name for name, new in names.items()}
    named = [old[culprit.node] for culprit in found.culprits]
    if sorted(named) != sorted(planted):
        causes = [f"{old[c.node]} ({c.cause})" for c in found.culprits[:4]]
        print(f"  missed {kinds}, exporters {sides}: planted {planted}, named {causes}", flush=True)
    return sorted(named) == sorted(planted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES), metavar="ARCHITECTURE")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, help="A folder that keeps the exports.")
    options = parser.parse_args()
    right, tried = Counter(), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names:
            print(name, flush=True)
            models, inputs = exports(name, options.cache or Path(scratch))
            picks = np.random.default_rng([options.seed, *name.encode()])
            cases = [[]] * 3 + [[kind] for kind in BUGS]
            cases += [picks.choice(list(BUGS), 2, replace=False).tolist() for _ in range(5)]
            for number, kinds in enumerate(cases):
                random = np.random.default_rng([options.seed, number, *name.encode()])
                if (outcome := trial(models, inputs, kinds, random)) is not None:
                    right[len(kinds)] += outcome
                    tried[len(kinds)] += 1
    for count in sorted(tried):
        print(f"{count} planted: exactly those named in {right[count]} of {tried[count]} cases")


if __name__ == "__main__":
    main()
