"""The layouts of detectors' outputs, and mean average precision against pycocotools."""

import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import special

import graphtap as gt
from graphtap.graph.detections import find_layout
from harness.onnx_models import parse
from tests.runs.helpers import read_csv, save_image

# An input of 100 × 200 has two objects. Row 2 repeats row 0, and the other rows are background.
RANDOM = np.random.default_rng(0)
CENTRED = np.hstack([RANDOM.uniform(30, 70, (40, 2)), RANDOM.uniform(5, 50, (40, 2))])
CENTRED[:3] = [[40, 30, 20, 40], [150, 60, 60, 20], [41, 30, 20, 40]]
CORNERS = np.hstack([CENTRED[:, :2] - CENTRED[:, 2:] / 2, CENTRED[:, :2] + CENTRED[:, 2:] / 2])
SCORES = np.full((40, 3), 1e-5)
SCORES[[0, 1, 2], [2, 0, 2]] = 0.9, 0.6, 0.5
SIZE, BEST, TOP = np.array([200, 100] * 2), SCORES.max(1, keepdims=True), SCORES.argmax(1)[:, None]
ONCE = np.where(np.arange(40)[:, None] == 2, 1e-5, SCORES)
LAYOUTS = {
    "YOLOv8": {"output0": np.hstack([CENTRED, SCORES]).T},
    "YOLOv8 turned": {"output0": np.hstack([CENTRED, SCORES])},
    "YOLOv5": {"output0": np.hstack([CENTRED, BEST, SCORES / BEST])},
    "YOLOv7": {"output": np.hstack([0 * BEST, CORNERS, TOP, BEST])[:2]},
    "YOLOv10": {"output0": np.hstack([CORNERS, BEST, TOP])[:2]},
    "torchvision": {"boxes": CORNERS[:2], "labels": TOP[:2, 0], "scores": BEST[:2, 0]},
    "MMDetection": {"dets": np.hstack([CORNERS, BEST])[:2], "labels": TOP[:2].T},
    "TensorFlow": {
        "num_detections": np.array([2.0]),
        "detection_boxes": (CORNERS / SIZE)[:2, [1, 0, 3, 2]],
        "detection_classes": TOP[:2].T.astype(float),
        "detection_scores": BEST[:2].T,
    },
    "DETR": {
        "logits": 5 + np.log(np.hstack([ONCE, 1 - ONCE.sum(1, keepdims=True)])),
        "pred_boxes": CENTRED / SIZE,
    },
    "RT-DETR": {"logits": special.logit(ONCE), "pred_boxes": CENTRED / SIZE},
    "apart and turned": {"boxes": CORNERS.T, "scores": SCORES.T},
}


@pytest.mark.parametrize("outputs", LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_gives_the_same_detections(outputs):
    found = find_layout(outputs).detections(outputs, (100, 200))
    np.testing.assert_allclose(found.boxes, [[30, 10, 50, 50], [120, 50, 180, 70]])
    np.testing.assert_allclose(found.scores, [0.9, 0.6])
    assert (found.classes.tolist(), found.rows.tolist()) == ([2, 0], [0, 1])


@pytest.mark.parametrize("shape", [(10,), (12, 8), (3, 6, 6)])
def test_other_outputs_have_no_layout(shape):
    assert find_layout({"y": RANDOM.normal(size=shape)}) is None


@pytest.fixture
def detector():
    """Six grey images of 80 × 40, COCO's labels, and a model that looks its boxes up by the grey.

    Its input is 20 × 20. It gives the model and the detections, as COCO writes them.
    """
    random, table, truth, detections = np.random.default_rng(1), np.zeros((6, 12, 6)), [], []
    for image in range(6):
        save_image(f"images/{image}.png", np.full((40, 80, 3), image))
        for row in range(12):
            if row % 2 == 0:
                box, kind = random.uniform([2, 2, 10, 8], [40, 18, 35, 18]), random.integers(3)
                own = {"bbox": box.tolist(), "category_id": 5 * int(kind) + 1, "area": 1}
                truth.append({"id": len(truth) + 1, "image_id": image, "iscrowd": row == 10, **own})
            near, score = box + random.uniform(-2, 2, 4), random.uniform(0.05, 1)
            kind = kind if random.random() < 0.8 else random.integers(3)
            table[image, row] = *near[:2] / [4, 2], *(near[:2] + near[2:]) / [4, 2], score, kind
            own = {"bbox": near.tolist(), "category_id": 5 * int(kind) + 1, "score": score}
            detections.append({"image_id": image, **own})
    labels = {
        "info": {},
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(6)][::-1],
        "categories": [{"id": 5 * n + 1, "name": name} for n, name in enumerate("abc")],
        "annotations": truth,
    }
    Path("coco.json").write_text(json.dumps(labels))
    Path("config.json").write_text(json.dumps({"id2label": dict(enumerate("abc"))}))
    text = """g (uint8[N,3,20,20] x) => (float[N,12,6] y) {
        whole = Cast <to = 6> (x)
        grey = ReduceMax <axes = [1, 2, 3], keepdims = 0> (whole)
        y = Gather(table, grey) }"""
    model = parse(text, 17, {"table": table.astype(np.float32)})
    Path("detector.onnx").write_bytes(model.SerializeToString())
    return "detector.onnx", detections


def coco_scores(detections):
    truth = COCO("coco.json")
    judge = COCOeval(truth, truth.loadRes(detections), "bbox")
    judge.evaluate(), judge.accumulate(), judge.summarize()
    return judge.stats[:2]


def test_mean_average_precision_is_cocos(detector):
    found = gt.evaluate(detector[0], gt.dataset("images", labels="coco.json"))
    own = found.mean_average_precision, found.average_precision_50
    assert own == pytest.approx(coco_scores(detector[1]), abs=1e-6)
    assert 0.1 < own[0] < own[1] < 1 and found.worst
    assert str(found).startswith("Mean average precision")


@pytest.mark.parametrize("form", ["yolo", "dicts"])
def test_other_forms_of_labels_give_the_same(detector, form):
    labels = json.loads(Path("coco.json").read_text())
    labels["annotations"] = [item for item in labels["annotations"] if not item["iscrowd"]]
    Path("coco.json").write_text(json.dumps(labels))
    Path("yolo").mkdir()
    dicts = [{"boxes": [], "labels": []} for _ in range(6)]
    for item in labels["annotations"]:
        (x, y, w, h), kind, image = item["bbox"], item["category_id"] // 5, item["image_id"]
        dicts[image]["boxes"].append([x, y, x + w, y + h])
        dicts[image]["labels"].append(kind)
        with open(f"yolo/{image}.txt", "a") as file:
            print(kind, (x + w / 2) / 80, (y + h / 2) / 40, w / 80, h / 40, file=file)
    found = gt.evaluate(
        detector[0], gt.dataset("images", labels=dicts if form == "dicts" else form)
    )
    assert found.mean_average_precision == pytest.approx(coco_scores(detector[1])[0], abs=1e-6)


def test_boxes_are_written_without_labels_in_the_images_own_pixels(detector):
    gt.evaluate(detector[0], "images", out="m.csv")
    rows, sure = read_csv(), [item for item in detector[1] if item["score"] >= 0.25]
    best = max((item for item in sure if item["image_id"] == 0), key=lambda item: item["score"])
    x, y, width, height = best["bbox"]
    assert len(rows) == len(sure)
    corners = [float(rows[0][name]) for name in ("x1", "y1", "x2", "y2")]
    assert corners == pytest.approx([x, y, x + width, y + height], abs=1e-4)
