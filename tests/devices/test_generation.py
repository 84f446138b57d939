"""A decoder generates on a device what it does on the CPU."""

import numpy as np

import graphtap as gt
from graphtap.engines.onnxruntime.device_array import DeviceArray
from graphtap.engines.onnxruntime.session import Session
from harness.onnx_models import CNN

LLAMA = CNN.with_name("tiny-llama") / "model.onnx"


def test_the_cache_stays_on_the_device_and_the_selection_comes_back(webgpu, monkeypatch):
    expected = gt.load(LLAMA).tap("hidden_states").generate([5, 6, 7], 3, stop=())
    fed, run = [], Session.run

    def watched(session, feeds, *rest):
        fed.append(type(feeds["past_key_values.0.key"]))
        return run(session, feeds, *rest)

    monkeypatch.setattr(Session, "run", watched)
    tap = gt.load(LLAMA, check_device=False, **webgpu).tap("hidden_states")
    made = tap.generate([5, 6, 7], 3, stop=())
    assert fed == [np.ndarray, DeviceArray, DeviceArray]
    np.testing.assert_allclose(made.logits, expected.logits, atol=1e-4)
    for name, found in made.steps[2].values.items():
        assert isinstance(found, np.ndarray)
        np.testing.assert_allclose(found, expected.steps[2].values[name], atol=1e-4)
