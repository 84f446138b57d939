import numpy as np
import pytest

from tests.autodiff.drawing import case, check_drawn

# With how many parameters each takes.
ACTIVATIONS = {
    "Relu": 0,
    "Tanh": 0,
    "Sigmoid": 0,
    "Affine": 2,
    "LeakyRelu": 1,
    "ThresholdedRelu": 1,
    "ScaledTanh": 2,
    "HardSigmoid": 2,
    "Elu": 1,
    "Softsign": 0,
    "Softplus": 0,
}


def recurrent(d, op_type, gates, activations, **attrs):
    direction, layout = d.pick(None, "reverse", "bidirectional"), d.pick(0, 0, 1)
    ways, steps, batch, hidden = 1 + (direction == "bidirectional"), d.int(1, 4), d.int(1, 3), 2
    state = (batch, ways, hidden) if layout else (ways, batch, hidden)
    inputs = [
        d.normal(*((batch, steps) if layout else (steps, batch)), 3),
        d.normal(ways, gates * hidden, 3) / 2,
        d.normal(ways, gates * hidden, hidden) / 2,
        d.maybe(d.normal(ways, 2 * gates * hidden) / 2),
        d.maybe(np.int32(d.ints(0, steps, batch))),
        d.maybe(d.normal(*state)),
    ]
    if op_type == "LSTM":
        inputs += [d.maybe(d.normal(*state)), d.maybe(d.normal(ways, 3 * hidden) / 2)]
    if d.int(0, 1):
        attrs["activations"] = [d.pick(*ACTIVATIONS) for _ in range(ways * activations)]
        for kind in d.pick([], ["alpha", "beta"]):
            attrs[f"activation_{kind}"] = d.uniform(0.2, 0.8, ways * activations).tolist()
    attrs |= {"direction": direction, "layout": layout, "clip": d.pick(None, None, 0.75)}
    return case(op_type, *inputs, outputs=2 + (op_type == "LSTM"), hidden_size=hidden, **attrs)


def rnn(d):
    return recurrent(d, "RNN", 1, 1)


def gru(d):
    return recurrent(d, "GRU", 3, 2, linear_before_reset=d.int(0, 1))


def lstm(d):
    return recurrent(d, "LSTM", 4, 3, input_forget=d.int(0, 1))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("make", [rnn, gru, lstm])
def test_gradients_match_differences(make, seed):
    check_drawn(make, seed)
