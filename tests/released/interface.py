"""Describes the public interface as plain data. `interface.json` is this, for the last release."""

import dataclasses
import inspect

import click
import numpy as np

import graphtap as gt
from graphtap.cli import main
from harness.onnx_models import CNN, randn

# Only graphtap makes these, from arguments that no program can supply.
NOT_CONSTRUCTED = {"Batch", "Dataset", "Model", "Tap"}


def parameters(function):
    """Each parameter as `name:kind`, with `=default` if it has one."""
    return [
        f"{p.name}:{p.kind.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    found = {}
    named = {name: getattr(gt, name) for name in gt.__all__}
    for name in [name for name, item in named.items() if inspect.ismodule(item)]:
        module = named.pop(name)
        own = [
            n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__
        ]
        public = getattr(module, "__all__", [n for n in own if not n.startswith("_")])
        named |= {f"{name}.{inner}": getattr(module, inner) for inner in public}
    for name, item in named.items():
        is_error = inspect.isclass(item) and issubclass(item, BaseException)
        found[name] = [] if is_error or name in NOT_CONSTRUCTED else parameters(item)
        for member, method in inspect.getmembers(item, inspect.isfunction):
            if inspect.isclass(item) and (not member.startswith("_") or member == "__call__"):
                found[f"{name}.{member}"] = parameters(method)
    return found


def error_bases():
    errors = (getattr(gt, name) for name in gt.__all__ if name.endswith("Error"))
    return {error.__name__: [base.__name__ for base in error.__mro__[1:]] for error in errors}


def flags():
    """For each command, each flag with the kind of value that it takes, and any choices."""
    found = {}
    for name in main.list_commands(None):
        found[name] = {}
        for option in main.get_command(None, name).params:
            kind = ["flag" if getattr(option, "is_flag", False) else "value"]
            kind += ["multiple"] if option.multiple else []
            kind += option.type.choices if isinstance(option.type, click.Choice) else []
            is_option = isinstance(option, click.Option)
            position = f"argument {len(found[name]) + 1}"
            spellings = [*option.opts, *option.secondary_opts] if is_option else [position]
            found[name] |= dict.fromkeys(spellings, kind)
    return found


def attributes(folder):
    """The public attributes of the objects that the functions return."""
    model, x = gt.load(CNN), randn(24, 3, 32, 32)
    data, seen = gt.dataset(x, labels=np.arange(24) % 3), {}

    class Watcher:
        def on_start(self, info):
            seen["RunInfo"] = info

        def on_batch(self, batch):
            seen["Batch"] = batch

    tap = model.tap("block*", grad=gt.CrossEntropy())
    result, run = tap(x[:2], labels=[0, 1]), tap.run(data, out=folder, callbacks=Watcher())
    summary, ranking = gt.summary(model), gt.rank(model, data, purpose="features")
    tuned = gt.finetune(model, data, train="block", epochs=1)
    diff = gt.diff(model, tuned, x[:2])
    objects = seen | {
        "Model": model,
        "Layer": model.layers["block"],
        "TensorInfo": model.tensors["logits"],
        "Dataset": data,
        "Tap": tap,
        "Result": result,
        "Tensors": result.values,
        "Collection": result.forward_output,
        "Run": run,
        "Column": run.values["relu1"],
        "Summary": summary,
        "Summary's layer": summary.layers["block"],
        "Explanation": gt.explain(model, x[:1]),
        "Ranking": ranking,
        "Ranking's entry": ranking[0],
        "finetune's model": tuned,
        "Diff": diff,
        "Diff's culprit": diff.culprits[0],
    }
    return {name: public_names(item) for name, item in objects.items()}


def public_names(item):
    fields = (
        [field.name for field in dataclasses.fields(item)]
        if hasattr(item, "__dataclass_fields__")
        else []
    )
    return sorted({name for name in (*dir(item), *fields) if not name.startswith("_")})
