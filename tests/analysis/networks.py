"""Small networks in PyTorch, whose own counts, settings and gradients the tests expect."""

import functools
import io
import warnings

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1)
        self.relu1 = nn.ReLU()
        self.conv2 = nn.Conv2d(width, width, 1)
        self.relu2 = nn.ReLU()

    def forward(self, x):
        return self.relu2(x + self.conv2(self.relu1(self.conv1(x))))


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 5, stride=2, padding=2)
        self.pool = nn.MaxPool2d(2)
        self.blocks = nn.Sequential(*(Residual(8) for _ in range(3)))
        self.mean = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(8, 5)

    def forward(self, x):
        return self.fc(self.mean(self.blocks(self.pool(self.stem(x)))).flatten(1))


class SelfAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))

    def maps(self, x, mask=0):
        q, k = self._split(self.query(x)), self._split(self.key(x))
        return (q @ k.transpose(2, 3) * 0.5 + mask).softmax(-1)

    def _split(self, x):
        return x.reshape(x.shape[0], x.shape[1], self.heads, 4).transpose(1, 2)

    def forward(self, x, mask):
        mixed = self.maps(x, mask) @ self._split(self.value(x))
        return mixed.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(12, eps=1e-6)
        self.attention = SelfAttention(12, 3)
        self.mlp = nn.Sequential(nn.Linear(12, 20), nn.GELU(), nn.Linear(20, 12))

    def forward(self, x, mask=0):
        x = x + self.attention(self.norm(x), mask)
        return x + self.mlp(x)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 12)
        self.layers = nn.ModuleList(Block() for _ in range(3))
        self.fc = nn.Linear(12, 2)

    def forward(self, input_ids, attention_mask):
        x = self.words(input_ids)
        mask = (1 - attention_mask[:, None, None].float()) * torch.finfo(torch.float32).min
        for layer in self.layers:
            x = layer(x, mask)
        return self.fc(x[:, 0])


class Vit(nn.Module):
    """Its image is not square, so that rows and columns cannot be mistaken for each other."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 12, 8, stride=8)
        self.token = nn.Parameter(torch.randn(1, 1, 12))
        self.places = nn.Parameter(torch.randn(1, 13, 12))
        self.layers = nn.Sequential(Block(), Block())
        self.fc = nn.Linear(12, 5)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.places
        return self.fc(self.layers(x)[:, 0])


class Tied(nn.Module):
    """One table embeds and scores, and one layer runs twice."""

    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(30, 12), nn.Linear(12, 12)
        self.head = nn.Linear(12, 30, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids):
        return self.head(self.mix(self.mix(self.words(ids)).tanh()))


class Causal(nn.Module):
    """Its mask and its first state are constants in an export, and no parameters."""

    def __init__(self):
        super().__init__()
        self.block, self.lstm = Block(), nn.LSTM(12, 4, batch_first=True)
        self.register_buffer("seen", torch.ones(5, 5, dtype=torch.bool).tril())

    def forward(self, x):
        x = self.block(x, torch.tensor([[0, -1e9, -1e9, -1e9, -1e9]] * 5))
        return self.lstm(torch.where(self.seen[:, :1], x, 0))[0]


def odd_convolutions():
    return nn.Sequential(
        nn.Conv3d(2, 4, (1, 3, 2), stride=(1, 2, 1)),
        nn.Flatten(1, 2),
        nn.Conv2d(12, 6, 3, padding=2, dilation=2, groups=3),
        nn.GroupNorm(2, 6),
        nn.ConvTranspose2d(6, 4, 4, stride=2, groups=2),
        nn.PReLU(4),
        nn.Flatten(2),
        nn.Conv1d(4, 3, 5, stride=3, bias=False),
    )


def normalised():
    return nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 4), nn.Dropout(0.3), nn.LayerNorm(4))


def _image(*shape):
    return (torch.randn(*shape),)


def _tokens():
    return torch.randint(4, 30, (2, 7)), torch.tensor([[1] * 7, [1] * 4 + [0] * 3])


_KINDS = {
    "cnn": (Cnn, lambda: _image(2, 3, 24, 32)),
    "vit": (Vit, lambda: _image(2, 3, 24, 32)),
    "text": (Text, _tokens),
    "tied": (Tied, lambda: _tokens()[:1]),
    "causal": (Causal, lambda: _image(2, 5, 12)),
    "odd": (odd_convolutions, lambda: _image(2, 2, 3, 9, 8)),
    "normalised": (normalised, lambda: _image(2, 6)),
}


@functools.cache
def network(kind):
    """The network and its inputs. No two weights are equal, or an exporter would merge them."""
    make, example = _KINDS[kind]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = make().eval()
        for tensor in (*net.parameters(), *net.buffers()):
            if tensor.is_floating_point():
                tensor.data += 0.05 * torch.randn_like(tensor)
        return net, example()


def exported(kind, dynamo=False, **options):
    """As bytes. The tracer's export has a dynamic batch, and for text a dynamic length."""
    return _exported(kind, dynamo, **options)


@functools.cache
def _exported(kind, dynamo, **options):
    net, inputs = network(kind)
    names = ["input_ids", "attention_mask"] if kind == "text" else ["x"]
    axes = {0: "batch", 1: "length"} if kind == "text" else {0: "batch"}
    options |= {"input_names": names, "output_names": ["logits"], "dynamo": dynamo}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            program = torch.onnx.export(net, inputs, verbose=False, **options)
            return program.model_proto.SerializeToString()
        file = io.BytesIO()
        torch.onnx.export(net, inputs, file, dynamic_axes=dict.fromkeys(names, axes), **options)
    return file.getvalue()


def write_tokenizer(path):
    """Words are split at spaces. The two that look like markup test the escaping."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = "[UNK] [CLS] [SEP] [PAD] a good bad film not very <script>alert(1)</script> \x1b[2J"
    vocabulary = {word: number for number, word in enumerate(words.split())}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.save(str(path))
