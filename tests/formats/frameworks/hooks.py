"""What PyTorch's own hooks give, in the form of the probe views."""

import copy

import numpy as np
import torch

from harness.onnx_models import relative_error

VIEWS = ("forward_input", "forward_output", "backward_input", "backward_output")


def tensors(nest):
    if isinstance(nest, torch.Tensor):
        return [nest.detach().numpy().copy()]
    if isinstance(nest, dict):
        return tensors(list(nest.values()))
    return [a for item in nest for a in tensors(item)] if isinstance(nest, list | tuple) else []


def hooked(net, *inputs, objective=None, **keywords):
    """The four views of a copy of `net`, and its weights' gradients."""
    net, views = copy.deepcopy(net).eval(), {view: {} for view in VIEWS}
    for path, module in net.named_modules():
        # Backward hooks refuse layers that work in place.
        if objective and hasattr(module, "inplace"):
            module.inplace = False

        def add(view, nest, path=path or "model"):
            # The backward pass meets a module's calls last first.
            known = views[view].get(path, [])
            new = tensors(nest)
            views[view][path] = new + known if view.startswith("backward") else known + new

        module.register_forward_pre_hook(
            lambda _, args, kwargs, add=add: add("forward_input", (args, kwargs)), with_kwargs=True
        )
        module.register_forward_hook(lambda _, args, y, add=add: add("forward_output", y))
        if objective:
            module.register_full_backward_hook(
                lambda _, x, y, add=add: add("backward_input", x) or add("backward_output", y)
            )
    args = [torch.tensor(x, requires_grad=objective is not None) for x in inputs]
    outputs = net(*args, **{name: torch.tensor(x) for name, x in keywords.items()})
    if objective:
        objective(outputs).backward()
    unwrapped = {
        view: {path: a[0] if len(a) == 1 else tuple(a) for path, a in by_path.items() if a}
        for view, by_path in views.items()
    }
    return unwrapped, {path: weight.grad for path, weight in net.named_parameters()}


def assert_views_equal(result, expected, views=VIEWS):
    for view in views:
        found = getattr(result, view).get_dict()
        assert found.keys() == expected[view].keys(), view
        for path, wanted in expected[view].items():
            assert type(found[path]) is type(wanted), (view, path)
            pairs = [(found[path], wanted)]
            if isinstance(wanted, tuple):
                pairs = zip(found[path], wanted, strict=True)
            for a, b in pairs:
                assert relative_error(a, b) < 1e-4 or np.abs(a - b).max() < 1e-7, (view, path)


def assert_parameters_equal(collection, net):
    found, weights = collection.get_dict(), dict(net.named_parameters())
    assert found.keys() == weights.keys()
    assert all(np.array_equal(found[path], w.detach().numpy()) for path, w in weights.items())
