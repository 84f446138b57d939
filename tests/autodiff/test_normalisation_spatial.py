import pytest

from tests.autodiff.drawing import case, check_drawn


def batch(d):
    training, shape = d.int(0, 1), d.pick((6,), (6, 3), (3, 3, 4), (2, 3, 2, 3), (2, 3, 2, 1, 2))
    channels = 3 if len(shape) > 1 else 1
    parameters = [*d.normal(3, channels), d.uniform(1, 2, channels)]
    attrs = {"training_mode": training, "epsilon": d.maybe(0.1), "momentum": d.maybe(0.6)}
    return case(
        "BatchNormalization", d.normal(*shape), *parameters, outputs=1 + 2 * training, **attrs
    )


def instance(d):
    x = d.normal(2, 3, 5, *d.ints(1, 2, d.int(0, 2)))
    return case("InstanceNormalization", x, *d.normal(2, 3), epsilon=d.maybe(0.1))


def group(d):
    x = d.normal(2, 6, 5, *d.ints(1, 2, d.int(0, 2)))
    attrs = {"num_groups": d.pick(1, 2, 3, 6), "epsilon": d.maybe(0.1)}
    return case("GroupNormalization", x, *d.normal(2, 6), **attrs)


def local_response(d):
    attrs = {"alpha": d.maybe(0.5), "beta": d.maybe(0.4), "bias": d.maybe(2.0)}
    return case("LRN", d.normal(2, d.int(1, 6), 2, 3), size=d.pick(1, 3, 5), **attrs)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("make", [batch, instance, group, local_response])
def test_gradients_match_differences(make, seed):
    check_drawn(make, seed)
