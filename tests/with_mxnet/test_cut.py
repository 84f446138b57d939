"""Real MXNet loads and runs the checkpoints that `cut` and `finetune` write."""

import numpy as np
import pytest

import graphtap as gt
from harness import mxnet_networks
from harness.mxnet_files import SHARED
from harness.mxnet_reference import ENGINES, infer, mx
from harness.onnx_models import randn


@pytest.fixture(scope="module")
def resnet():
    """A small residual network: its symbol, an input and its weights."""
    vision = mxnet_networks.vision
    net = vision.ResNetV1(vision.BasicBlockV1, [1, 1], [4, 4, 8], classes=5, prefix="net_")
    return mxnet_networks.seeded(net, (2, 3, 16, 16))


def loaded(model, folder, x):
    """What MXNet's own loader and executor make of a saved model, and its weights."""
    model.save(folder / "part-symbol.json")
    symbol, arguments, states = mx.model.load_checkpoint(str(folder / "part"), 0)
    assert set(states) == set(symbol.list_auxiliary_states())
    assert set(arguments) == {n for n in symbol.list_arguments() if "label" not in n} - {"data"}
    module = mx.mod.Module(symbol, label_names=None)
    module.bind([("data", x.shape)], for_training=False)
    module.set_params(arguments, states, allow_missing=True)
    found = module.predict(mx.io.NDArrayIter(x, batch_size=len(x))).asnumpy()
    return found, {name: array.asnumpy() for name, array in (arguments | states).items()}


def test_both_halves_compute_what_the_whole_does(resnet, tmp_path):
    symbol, x, weights = resnet
    model = gt.load(symbol, x, weights=weights)
    (name,) = model.layers["stage1"].outputs
    middle, front = loaded(model.cut("stage1"), tmp_path, x)
    expected = infer(symbol.get_internals()[name], weights | {"data": x})[name]
    np.testing.assert_allclose(middle, expected, atol=1e-5)
    found, back = loaded(model.cut(list(model.outputs), start="stage1"), tmp_path, middle)
    np.testing.assert_allclose(found, *infer(symbol, weights | {"data": x}).values(), atol=1e-4)
    assert sorted([*front, *back]) == sorted(weights)


def test_gluon_imports_a_part_with_a_head(resnet, tmp_path):
    symbol, x, weights = resnet
    model = gt.load(symbol, x, weights=weights)
    features, _ = loaded(model.cut("stage1"), tmp_path, x)
    _, arrays = loaded(model.cut("stage1", head=3), tmp_path, x)
    files = (str(tmp_path / name) for name in ("part-symbol.json", "part-0000.params"))
    net = mx.gluon.SymbolBlock.imports(next(files), ["data"], next(files))
    expected = features.mean((2, 3)) @ arrays["net_head_weight"].T
    np.testing.assert_allclose(net(mx.nd.array(x)).asnumpy(), expected, atol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_twenty_steps_follow_mxnets_own_gradients(resnet, engine, tmp_path):
    symbol, _, weights = resnet
    x, y, batches = randn(20, 3, 16, 16), np.arange(20) % 5, []
    tuned = gt.finetune(
        gt.load(symbol, x, weights=weights, engine=engine),
        gt.dataset(x, labels=y, batch_size=5),
        train="stage2",
        optimizer="sgd",
        lr=0.01,
        epochs=5,
        validation=0,
        callbacks=batches.append,
    )
    net = mx.gluon.SymbolBlock(symbol, mx.sym.var("data"))
    for name, parameter in net.collect_params().items():
        parameter.shape = weights[name].shape
        parameter.initialize(mx.init.Zero())
        parameter.set_data(mx.nd.array(weights[name]))
    trainer = mx.gluon.Trainer(net.collect_params(".*stage2"), "sgd", {"learning_rate": 0.01})
    for batch in batches:
        with mx.autograd.record(train_mode=False):
            scores = mx.nd.log_softmax(net(mx.nd.array(x[batch.ids])))
            loss = -mx.nd.pick(scores, mx.nd.array(y[batch.ids]))
        loss.backward(train_mode=False)
        trainer.step(5)
        np.testing.assert_allclose(batch.loss, loss.asnumpy(), atol=1e-3)
    found, after = loaded(tuned, tmp_path, x)
    np.testing.assert_allclose(found, net(mx.nd.array(x)).asnumpy(), atol=1e-3)
    changed = {name for name in weights if after[name].tobytes() != weights[name].tobytes()}
    assert changed == {name for name in weights if "stage2" in name and "running" not in name}


@pytest.mark.skipif(not SHARED.exists(), reason="needs the public checkpoints")
def test_a_checkpoint_of_2016_gets_a_new_head(tmp_path):
    y = np.arange(30) % 3
    x = 0.2 * randn(30, 3, 24, 24) + np.eye(3, dtype=np.float32)[y, :, None, None]
    source = SHARED / "mtcnn_det2" / "model-symbol.json"
    tuned = gt.finetune(source, gt.dataset(x, labels=y), train="conv4", epochs=2, head="new")
    found, _ = loaded(tuned.cut("prob1"), tmp_path, x)
    np.testing.assert_array_equal(found.argmax(1), y)
    np.testing.assert_allclose(found.sum(1), 1, atol=1e-5)


def test_a_kernel_that_is_patched_anew_gives_each_run_its_own_result(resnet):
    symbol, _, weights = resnet
    x = randn(2, 3, 16, 16)
    name = next(n for n, w in weights.items() if "stage2" in n and w.ndim == 4)
    models = (gt.load(symbol, x, weights=weights, engine=e) for e in ("mxnet", "onnxruntime"))
    taps = [model.tap([], patch={name: weights[name]}) for model in models]
    for seed in range(3):
        patch = {name: randn(*weights[name].shape, seed=seed) / 10}
        found, expected = (next(iter(tap(x, patch=patch).outputs.values())) for tap in taps)
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)
