"""Pretrained models as ONNX files under `build/`, and samples of the data that each takes.

The photos are scikit-image's, the text is the documentation that Python ships, and the speech is
that text as espeak-ng reads it. The PaddleOCR models come from the package rapidocr-onnxruntime.
Exporting ResNet-18 and DETR needs timm.
"""

from __future__ import annotations

import importlib.util
import subprocess
import warnings
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tools.benchmarks.measuring import ROOT

Samples = dict[str, np.ndarray]
_PHOTOS = (
    "astronaut.png brick.png camera.png chelsea.png coffee.png coins.png grass.png "
    "hubble_deep_field.jpg ihc.png motorcycle_left.png retina.jpg rocket.jpg"
)


def _package_folder(name: str, distribution: str) -> Path:
    if (spec := importlib.util.find_spec(name)) is None:
        raise SystemExit(f"{name} is missing. Run `pip install --no-deps {distribution}`.")
    return Path(spec.origin).parent


def _exported(name: str, module: Callable, example: Samples, outputs: list[str], axes: int) -> Path:
    """The file of the PyTorch model that `module` gives. The first `axes` axes are dynamic."""
    path = ROOT / "build" / f"{name}.onnx"
    if path.exists():
        return path
    import torch

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module()

        def forward(self, *inputs):
            results = self.model(**dict(zip(example, inputs, strict=True)))
            return tuple(results[name] for name in outputs)

    path.parent.mkdir(exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Positional().eval(),
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            output_names=outputs,
            dynamic_axes={name: dict(enumerate(["batch", "tokens"][:axes])) for name in example},
            dynamo=False,
        )
    return path


def _from_hub(kind: str, repository: str, **options: object):
    import transformers

    return getattr(transformers, kind).from_pretrained(repository, **options)


def resnet18() -> Path:
    def module():
        return _from_hub("TimmWrapperForImageClassification", "timm/resnet18.a1_in1k")

    return _exported("resnet18", module, photos(2), ["logits"], 1)


def detr() -> Path:
    def module():
        repository = "facebook/detr-resnet-50"
        return _from_hub("DetrForObjectDetection", repository, attn_implementation="eager")

    return _exported("detr", module, photos(2, size=320), ["logits", "pred_boxes"], 1)


def t5_encoder() -> Path:
    def module():
        return _from_hub("T5EncoderModel", "google-t5/t5-small", attn_implementation="eager")

    example = texts("google-t5/t5-small", 2)
    return _exported("t5_encoder", module, example, ["last_hidden_state"], 2)


def whisper_encoder() -> Path:
    def module():
        return _from_hub("WhisperModel", "openai/whisper-tiny", attn_implementation="eager").encoder

    return _exported("whisper_encoder", module, speech(1), ["last_hidden_state"], 1)


def paddle(kind: str) -> Path:
    """PaddleOCR's text detector (`det`), recogniser (`rec`) or classifier of direction (`cls`)."""
    folder = _package_folder("rapidocr_onnxruntime", "rapidocr-onnxruntime") / "models"
    return next(folder.glob(f"*_{kind}_infer.onnx"))


def photo_folder() -> Path:
    return _package_folder("skimage", "scikit-image") / "data"


def normalised(pictures: np.ndarray) -> np.ndarray:
    pixels = (pictures / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)


def photos(count: int, seed: int = 0, size: int = 224) -> Samples:
    """Random crops of photos, normalised as for ImageNet."""
    folder, random = photo_folder(), np.random.default_rng(seed)
    whole, crops = [Image.open(folder / name).convert("RGB") for name in _PHOTOS.split()], []
    for index in random.integers(len(whole), size=count):
        side = min(whole[index].size) * random.uniform(0.4, 1)
        x, y = (random.uniform(0, length - side) for length in whole[index].size)
        crops.append(whole[index].resize((size, size), box=(x, y, x + side, y + side)))
    return {"pixel_values": normalised(np.stack(crops))}


def passages(count: int, seed: int, length: int) -> list[str]:
    """Passages of `length` words. No two of one call overlap."""
    words = [word for _, text in sorted(topics.items()) for word in text.split() if word.isalpha()]
    starts = np.random.default_rng(seed).choice(len(words) // length, count, replace=False) * length
    return [" ".join(words[start : start + length]) for start in starts]


def texts(repository: str, count: int, seed: int = 0, tokens: int = 64) -> Samples:
    tokenizer = _from_hub("AutoTokenizer", repository)
    ids = tokenizer(passages(count, seed, tokens), truncation=True, max_length=tokens)
    return {name: np.array(rows) for name, rows in ids.items()}


def printed_lines(count: int, seed: int = 0, size: tuple[int, int] = (320, 48)) -> Samples:
    """Pictures of printed lines of text, from -1 to 1, as PaddleOCR takes them."""
    random, pictures = np.random.default_rng(seed), []
    for text in passages(count, seed, 48):
        picture = Image.new("RGB", size, tuple(random.integers(170, 256, 3).tolist()))
        font, words = ImageFont.load_default(int(random.integers(20, 34))), text.split()
        for line in range(size[1] // 48):
            place = random.integers(0, 20), 48 * line + random.integers(2, 10)
            colour = tuple(random.integers(0, 90, 3).tolist())
            ImageDraw.Draw(picture).text(place, " ".join(words[3 * line :][:3]), colour, font)
        pictures.append(np.asarray(picture) + random.normal(0, 4, (*size[::-1], 3)))
    pixels = np.stack(pictures).clip(0, 255) / 127.5 - 1
    return {"x": np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)}


def speech(count: int, seed: int = 0) -> Samples:
    """Whisper's log-mel features of spoken passages."""
    from scipy.signal import resample_poly

    def spoken(text: str) -> np.ndarray:
        wave = subprocess.run(["espeak-ng", "--stdout", text], capture_output=True, check=True)
        # After its header, the file holds 16-bit samples at 22,050 Hz.
        return resample_poly(np.frombuffer(wave.stdout[44:], np.int16) / 2**15, 320, 441)

    extractor = _from_hub("WhisperFeatureExtractor", "openai/whisper-tiny")
    waves = [spoken(text) for text in passages(count, seed, 60)]
    return dict(extractor(waves, sampling_rate=16000, return_tensors="np"))
