"""What watching a model costs while it trains: `gt.probe` beside labml's, and the Keras callback.

    python -m tools.benchmarks.training probe [--device cuda]
    KERAS_BACKEND=jax python -m tools.benchmarks.training keras

`probe` downloads ResNet-50 and MiniLM. Each figure is the median, over the rounds, of a run's time
divided by that of the plain run in the same round.
"""

from __future__ import annotations

import argparse
import copy
import gc
import statistics
import time
import warnings
from collections.abc import Callable

import numpy as np

import graphtap as gt
from tools.benchmarks.measuring import check_same, hardware


def _report(runs: dict[str, Callable[[], object]], rounds: int, clock: Callable[[], float]) -> None:
    """The first run is the plain one. Two rounds warm up, and the order turns each round."""
    times = {name: [] for name in runs}
    for turn in range(rounds + 2):
        for name in np.roll(list(runs), turn):
            start = clock()
            runs[name]()
            times[name].append(clock() - start)
    (_, plain), *others = ((name, np.array(seconds[2:])) for name, seconds in times.items())
    print(f"  plain: {statistics.median(plain) * 1000:,.1f} ms")
    for name, seconds in others:
        low, middle, high = np.percentile(seconds / plain - 1, [25, 50, 75])
        print(f"  {name}: {middle:+.1%} (quartiles {low:+.1%} to {high:+.1%})", flush=True)


def probe(arguments: argparse.Namespace) -> None:
    import torch
    import transformers

    warnings.filterwarnings("ignore", "(Full|For) backward hook")
    torch.manual_seed(0)
    scale = 8 if arguments.device == "cuda" else 1
    cases = {
        "microsoft/resnet-50": torch.randn(2 * scale, 3, 224, 224),
        "sentence-transformers/all-MiniLM-L6-v2": torch.randint(1000, 9000, (8 * scale, 128)),
    }
    for name, x in cases.items():
        print(f"{name}, a training step on {list(x.shape)}")
        model = transformers.AutoModel.from_pretrained(name).to(arguments.device).train()
        _probe_steps(model, x.to(arguments.device), arguments)
        gc.collect()


def _probe_steps(model, x, arguments: argparse.Namespace) -> None:
    import torch
    from labml.internal.analytics.models import ModelProbe

    def stepper(net) -> Callable[[], None]:
        optimiser = torch.optim.SGD(net.parameters(), 1e-4)

        def step() -> None:
            torch.manual_seed(0)
            optimiser.zero_grad()
            net(x).pooler_output.square().mean().backward()
            optimiser.step()
            if x.is_cuda:
                torch.cuda.synchronize()

        return step

    probes = {
        "labml, forward": ModelProbe,
        "graphtap, forward": lambda net: gt.probe(net, add_backward_hooks=False),
        "labml, with gradients": lambda net: ModelProbe(net, add_backward_hooks=True),
        "graphtap, with gradients": gt.probe,
        "graphtap, reduced to means": lambda net: gt.probe(net, reduce="mean"),
    }
    nets = {name: _out_of_place(copy.deepcopy(model)) for name in probes}
    if type(model).__name__ == "ResNetModel":
        probes["graphtap, with gradients, in place"] = gt.probe
        nets["graphtap, with gradients, in place"] = copy.deepcopy(model)
    attached = {name: attach(nets[name]) for name, attach in probes.items()}
    runs = {
        "plain": stepper(_out_of_place(model)),
        **{name: stepper(net) for name, net in nets.items()},
    }
    _report(runs, arguments.rounds, arguments.clock)
    ours, theirs = attached["graphtap, with gradients"], attached["labml, with gradients"]
    pairs = zip(model.parameters(), ours.model.parameters(), strict=True)
    print(f"  the weights have plain training's bits: {all(torch.equal(*p) for p in pairs)}")
    # labml's hooks have changed its weights by rounding, and training makes that grow.
    theirs.model.load_state_dict(ours.model.state_dict())
    stepper(ours.model)(), stepper(theirs.model)()
    for view in ("forward_output", "backward_input", "backward_output"):
        found, expected = (getattr(side, view).deep().get_dict() for side in (ours, theirs))
        keys = [key for key, t in expected.items() if torch.is_tensor(t) and t.is_floating_point()]
        arrays = ([side[key].numpy(force=True) for key in keys] for side in (found, expected))
        check_same(f"{view} and labml's", *arrays, 1e-2)


def _out_of_place(net):
    """labml's backward hooks refuse the `+=` of transformers' residual blocks."""

    def forward(block, x):
        return block.activation(block.layer(x) + block.shortcut(x))

    for module in net.modules():
        if type(module).__name__ == "ResNetBottleNeckLayer":
            module.forward = forward.__get__(module)
    return net


def _unet(size: int):
    import keras

    def block(x, width: int):
        for _ in range(2):
            x = keras.layers.Conv2D(width, 3, padding="same", use_bias=False)(x)
            x = keras.layers.ReLU()(keras.layers.BatchNormalization()(x))
        return x

    x = image = keras.Input((size, size, 3))
    skips = []
    for width in (16, 32, 64):
        skips.append(block(x, width))
        x = keras.layers.MaxPooling2D()(skips[-1])
    x = keras.layers.Dropout(0.1, name="bottleneck")(block(x, 128))
    for width in (64, 32, 16):
        x = keras.layers.Conv2DTranspose(width, 2, 2)(x)
        x = block(keras.layers.Concatenate()([x, skips.pop()]), width)
    model = keras.Model(image, keras.layers.Conv2D(1, 1, activation="sigmoid")(x))
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    return model


def keras_callback(arguments: argparse.Namespace) -> None:
    import keras

    size = 256 if arguments.device == "cuda" else 128
    images = np.random.default_rng(0).random((36, size, size, 3), np.float32)
    masks, paths = np.float32(images[..., :1] > 0.5), [f"{i}.png" for i in range(len(images))]
    options = {"batch_size": 8, "verbose": 0}
    print(f"A U-Net on {keras.config.backend()}, {len(images)} images of {size}×{size}")

    def fitted(callbacks: list):
        keras.utils.set_random_seed(0)
        model = _unet(size)
        history = model.fit(images[:16], masks[:16], callbacks=callbacks, **options).history
        return model, [*model.get_weights(), *history.values()]

    def read(batch: gt.Batch) -> None:
        assert len(batch.ids) == len(batch.loss) == len(batch.predictions) == len(batch.labels)

    model, expected = fitted([])
    _, found = fitted([gt.callbacks.keras(read, select="bottleneck")])
    # TensorFlow's threads can make two plain runs differ.
    for name, other in {"with the callback": found, "in a second plain run": fitted([])[1]}.items():
        gap = max(np.abs(np.subtract(a, b)).max() for a, b in zip(other, expected, strict=True))
        print(f"  {name}, the weights and metrics differ by {gap:.1e}")
    watchers = {
        "plain": [],
        "with the callback": [gt.callbacks.keras(lambda batch: None, ids=paths)],
        "and losses, and a layer": [gt.callbacks.keras(read, ids=paths, select="bottleneck")],
    }
    for title, loop in {"Validation": model.evaluate, "Training": model.fit}.items():
        print(title)
        runs = {
            name: lambda loop=loop, own=own: loop(images, masks, callbacks=own, **options)
            for name, own in watchers.items()
        }
        _report(runs, arguments.rounds // (1 if title == "Validation" else 4), arguments.clock)


if __name__ == "__main__":
    benchmarks = {"probe": probe, "keras": keras_callback}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=benchmarks)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="for a busy machine",
    )
    arguments = parser.parse_args()
    print(hardware())
    benchmarks[arguments.name](arguments)
