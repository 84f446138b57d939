"""What `print` and a notebook show."""

import io
import re
from html.parser import HTMLParser

import pytest

import graphtap as gt
from harness.mxnet_files import WEIGHTS, checkpoint, classifier, symbol
from harness.onnx_models import CNN, randn

torch = pytest.importorskip("torch")

from tests.analysis.networks import exported  # noqa: E402


def test_the_tree_is_indented_with_settings_and_folded_repeats():
    assert str(gt.load(exported("cnn"))).splitlines()[1:] == [
        "  stem: Conv(3→8, kernel=5×5, stride=2, padding=2)",
        "  pool: MaxPool(kernel=2×2, stride=2)",
        "  blocks: Module",
        "    0-2: 3 × Module",
        "      conv1: Conv(8→8, kernel=3×3, padding=1)",
        "      relu1: Relu",
        "      conv2: Conv(8→8, kernel=1×1)",
        "      relu2: Relu",
        "  mean: GlobalAveragePool",
        "  fc: Linear(8→5)",
    ]


@pytest.mark.parametrize(
    ("kind", "options", "line"),
    [
        ("text", {"dynamo": True}, "layers.0-2: 3 × Block"),
        ("text", {"dynamo": True}, "attention: SelfAttention(heads=3)"),
        ("text", {}, "attention: Attention(heads=3)"),
        ("text", {}, "words: Embedding(30→12)"),
        ("text", {"opset_version": 14}, "norm: LayerNorm(12, eps=1e-06)"),
        ("text", {"opset_version": 14}, "1: GELU"),
        ("odd", {}, "0: Conv(2→4, kernel=1×3×2, stride=1×2×1)"),
        ("odd", {}, "2: Conv(12→6, kernel=3×3, padding=2, dilation=2, groups=3)"),
        ("odd", {}, "3: GroupNorm(6, groups=2, eps=1e-05)"),
        ("odd", {}, "4: ConvTranspose(6→4, kernel=4×4, stride=2, groups=2)"),
        ("normalised", {}, "0: BatchNormalization(6, eps=1e-05)"),
    ],
)
def test_layers_show_what_they_were_made_with(kind, options, line):
    assert line in map(str.strip, str(gt.load(exported(kind, **options))).splitlines())


def test_a_live_module_shows_what_its_graph_has_lost():
    net = torch.nn.Sequential(torch.nn.GroupNorm(2, 4), torch.nn.Dropout(0.3)).eval()
    assert str(gt.load(net, torch.ones(2, 4, 3))).splitlines() == [
        "Sequential",
        "  0: GroupNorm(4, groups=2, eps=1e-05)",
        "  1: Dropout(dropout=0.3)",
    ]


def test_an_mxnet_symbol_prints_without_weights(tmp_path):
    window = {"kernel": (3, 3), "stride": (2, 2)}
    document = symbol(
        ("Convolution", "conv", "data conv_weight conv_bias", {"num_filter": 4, **window}),
        ("Pooling", "pool", "conv", {"pool_type": "avg", **window}),
        ("Dropout", "drop", "pool", {"p": 0.25}),
    )
    assert str(gt.load(checkpoint(tmp_path, document))).splitlines()[1:] == [
        "  conv: Convolution(3→4, kernel=3×3, stride=2)",
        "  pool: Pooling(avg, kernel=3×3, stride=2)",
        "  drop: Dropout(dropout=0.25)",
    ]


def test_a_few_named_layers_are_not_folded_out_of_sight():
    model = gt.load(CNN)
    assert "conv2: Conv(8→8" in str(model)
    assert "conv2" in str(model.parameters)


def test_weights_print_as_a_tree_of_shapes(tmp_path):
    assert str(gt.load(exported("cnn")).parameters).splitlines()[:5] == [
        "Collection (16)",
        "  blocks.0-2: 3 ×",
        "    conv1",
        "      bias: float32[8]",
        "      weight: float32[8,8,3,3]",
    ]
    model = gt.load(checkpoint(tmp_path, classifier(), WEIGHTS))
    assert "  conv\n    bias: float32[3]\n    weight: float32[3,2,1,1]" in str(model.parameters)


class Text(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_objects_show_names_and_shapes_as_text_and_as_html(tmp_path):
    model, x = gt.load(CNN), randn(2, 3, 32, 32)
    result = model.tap(grad="logits")(x)
    model.tap("relu0").run(x, out=tmp_path / "run")
    shown = [
        (model, "Conv(3→8, kernel=3×3, stride=2, padding=1)"),
        (model.parameters, "float32[8,3,3,3]"),
        (result, "float32[2,8,16,16]"),
        (result.grads, "float32[2,3,32,32]"),
        (result.forward_output, "float32[2,10]"),
        (gt.open(tmp_path / "run"), "float32[2,8,16,16]"),
        (gt.summary(model), "1×8×16×16"),
    ]
    for item, expected in shown:
        page = Text(item._repr_html_())
        assert {"details", "table"} & set(page.tags)
        for text in (str(item), page.text):
            assert expected in text
        for text in (str(item), repr(item), page.text):
            assert not re.search(r"\d\.\d{4}", text.replace(str(tmp_path), ""))
            assert len(text.split()) < 200


@pytest.mark.filterwarnings("ignore")
def test_a_layer_that_runs_twice_or_is_stacked_keeps_its_settings():
    class Twice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv1d(4, 4, 3, stride=2)
            self.rnn = torch.nn.GRU(3, 5, num_layers=2, batch_first=True)

        def forward(self, x):
            return self.rnn(self.conv(self.conv(x)))[0]

    file = io.BytesIO()
    torch.onnx.export(Twice(), (torch.ones(1, 4, 15),), file, dynamo=False)
    assert str(gt.load(file.getvalue())).splitlines()[1:] == [
        "  conv: Conv(4→4, kernel=3, stride=2)",
        "  rnn: GRU(3→5)",
    ]
