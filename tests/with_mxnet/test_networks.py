"""Networks. `tools/coverage/mxnet_operators.py` does the same with whole networks of the zoo."""

import pytest

from harness.mxnet_files import SHARED
from harness.mxnet_networks import checkpoint, distances, seeded, vision
from harness.mxnet_reference import mx


def part(features, *layers):
    net = mx.gluon.nn.HybridSequential()
    net.add(*(features[layer] for layer in layers))
    return net


def resnet(kind, block):
    return kind(block, [2, 1], [4, 4, 8], classes=5)


# Each family with fewer or narrower blocks, and the shape of its input.
FAMILIES = {
    "alexnet": (lambda: vision.alexnet().features[:6], (2, 3, 40, 40)),
    "densenet": (lambda: vision.DenseNet(4, 2, [2, 1], 2, classes=5), (2, 3, 56, 56)),
    "inception": (lambda: part(vision.inception_v3().features, 10, 16), (1, 8, 7, 7)),
    "mobilenet": (lambda: vision.mobilenet0_25().features[:15], (2, 3, 16, 16)),
    "mobilenet v2": (lambda: vision.mobilenet_v2_0_25().features[:6], (2, 3, 16, 16)),
    "resnet v1": (lambda: resnet(vision.ResNetV1, vision.BasicBlockV1), (2, 3, 32, 32)),
    "resnet v2": (lambda: resnet(vision.ResNetV2, vision.BottleneckV2), (2, 3, 32, 32)),
    "squeezenet": (lambda: vision.squeezenet1_1().features[:6], (2, 3, 34, 34)),
    "vgg": (lambda: vision.VGG([1, 2], [4, 8], batch_norm=True).features[:11], (2, 3, 8, 8)),
}


def assert_near(network):
    values, grads = zip(*distances(*network), strict=True)
    assert all(error < 1e-4 for error, _ in values), values
    assert grads[-1][0] < 1e-3, grads


@pytest.mark.parametrize(("make", "shape"), FAMILIES.values(), ids=FAMILIES)
def test_the_engines_agree_on_a_zoo_family(make, shape):
    assert_near(seeded(make(), shape))


@pytest.mark.parametrize("path", sorted(SHARED.glob("*/*.params")), ids=lambda p: p.parent.name)
def test_the_engines_agree_on_a_public_checkpoint(path):
    assert_near(checkpoint(path.with_name("model")))


def test_the_engines_agree_where_channels_join_inside_a_block_of_eight():
    def network(x):
        parts = [mx.sym.Convolution(x, kernel=(1, 1), num_filter=n) for n in (13, 19)]
        return mx.sym.Convolution(mx.sym.concat(*parts), kernel=(3, 3), num_filter=32)

    assert_near(seeded(network, (1, 16, 8, 8)))
