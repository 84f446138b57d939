"""A framework that has lost a private part gets the blame, and the model does not."""

import pkgutil
import sys
from importlib.metadata import version

import onnx_ir as ir
import pytest

import graphtap as gt
from graphtap.formats.frameworks.internals import internal_attribute
from harness.onnx_models import randn

X = randn(2, 3)


def assert_blames(package, part, function, *arguments):
    with pytest.raises(gt.ModelError) as caught:
        function(*arguments)
    text = str(caught.value)
    assert text.startswith("graphtap needs ")
    assert f"{part}, which {package} {version(package)} does not have" in text
    assert f'pip install "{package}==' in text


def remove(monkeypatch, path, user):
    """Remove a private part, and have the module that uses it imported anew."""
    owner, _, name = path.rpartition(".")
    monkeypatch.delattr(pkgutil.resolve_name(owner), name)
    monkeypatch.delitem(sys.modules, f"graphtap.formats.frameworks.{user}", raising=False)


@pytest.mark.parametrize(
    "path",
    [
        "torch._C._is_fwd_grad_enabled",
        "torch.export._patches.register_lstm_while_loop_decomposition",
        "torch.export._patches.register_gru_while_loop_decomposition",
    ],
)
def test_an_export_names_what_pytorch_has_lost(path, monkeypatch):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript.optimizer")
    remove(monkeypatch, path, "torch_exporter")
    assert_blames("torch", path, gt.load, torch.nn.Linear(3, 2), X)


def test_a_recording_is_refused_if_writes_in_place_cannot_be_seen(monkeypatch):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(3, 2)
    # The attribute belongs to a built-in base class, from which it cannot be deleted.
    monkeypatch.setattr(torch, "Tensor", type("Tensor", (), {}))
    assert_blames("torch", "Tensor._version", gt.record, model, X)


def test_a_lost_attribute_is_named_with_its_class():
    torch = pytest.importorskip("torch")
    maker = torch.ones(1, requires_grad=True).exp().grad_fn
    part = "ExpBackward0._saved_dim"
    assert_blames("torch", part, internal_attribute, "torch", maker, "_saved_dim")


@pytest.mark.parametrize("way", [gt.load, gt.record])
@pytest.mark.parametrize(
    "path",
    [
        "keras.src.backend.common.masking.get_keras_mask",
        "keras.src.backend.common.masking.set_keras_mask",
        "keras.Layer._flatten_layers",
    ],
)
def test_what_keras_has_lost_is_named(path, way, monkeypatch):
    keras = pytest.importorskip("keras")
    model = keras.layers.Dense(2)
    if "masking" in path:
        remove(monkeypatch, path, "keras")
    else:
        monkeypatch.delattr(keras.Layer, "_flatten_layers")
    assert_blames("keras", path.rpartition(".")[2], way, model, X)


def test_a_keras_tensor_without_its_history_is_named():
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    delattr(model.inputs[0], "_keras_history")
    assert_blames("keras", "KerasTensor._keras_history", gt.load, model, X)


def test_mlx_does_not_stay_in_training_mode_in_silence():
    model = pytest.importorskip("mlx.nn").Dropout()
    del vars(model)["_training"]
    assert_blames("mlx", "Dropout._training", gt.record, model, X)


def test_onnx_ir_still_has_the_method_that_file_tensors_override():
    assert hasattr(ir.ExternalTensor, "_check_path_containment")
