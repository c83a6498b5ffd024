"""From an image file to an answer."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

import depthc
from depthc import api, load
from depthc.runtime.signature import Axis, InputSpec, Signature
from depthc.runtime.tasks.vision import Segmenter
from depthc.sources.images import image_encoder
from tests import models
from tests.tasks.pictures import parts, picture, write

ANY_SIZE = Signature(
    [
        InputSpec(
            "pixel_values", "float32", [Axis(None, 3, 3), Axis("h", 1, None), Axis("w", 1, None)]
        )
    ],
    [],
    [],
    ["logits"],
    [],
    "mapping",
    None,
)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    model, processor = parts("vit")
    depthc.compile(model, None, processor=processor).save(folder := tmp_path_factory.mktemp("vit"))
    return depthc.load(folder)


@pytest.mark.parametrize(
    "name", ["ViT", "DeiT", "Bit", "CLIP", "ConvNext", "Detr", "Segformer", "MobileViT"]
)
def test_the_pixels_are_the_processors(name):
    processor = getattr(hf, f"{name}ImageProcessorPil")()
    encoder = image_encoder(processor, ANY_SIZE, 1)
    for seed, size in enumerate([(500, 375), (31, 97), (801, 800), (1400, 300)]):
        image = picture(seed, size)
        expected = processor(image, return_tensors="np")["pixel_values"]
        np.testing.assert_array_equal(
            encoder.feed(encoder.encode([image]))["pixel_values"], expected
        )


def test_a_processor_that_does_something_else_is_not_imitated():
    class Inverting(hf.ViTImageProcessorPil):
        def preprocess(self, images, **options):
            return super().preprocess(
                [image.point(lambda v: 255 - v) for image in images], **options
            )

    assert image_encoder(Inverting(), ANY_SIZE, 1) is None


def test_grey_rgba_cmyk_deep_and_rotated_images(vit, tmp_path):
    image, exif = picture(), Image.Exif()
    exif[0x0112] = 6
    grey = image.convert("L")
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    image.convert("RGBA").save(tmp_path / "alpha.png")
    image.convert("CMYK").save(tmp_path / "print.tif")
    grey.save(tmp_path / "grey.png")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    plain, plain_grey = vit.predict([image, grey.convert("RGB")], batch_size=1)
    for name in ("turned.png", "alpha.png", "print.tif"):
        assert vit.predict(tmp_path / name) == [plain]
    assert (
        vit.predict([tmp_path / "grey.png", (tmp_path / "deep.png").read_bytes()], 1)
        == [plain_grey] * 2
    )


def test_a_file_is_answered_without_torch_and_a_bad_one_is_named(vit, tmp_path, depthc):
    index = write(tmp_path, 3)
    code = "import sys; from depthc.cli.main import app; app(standalone_mode=False)"
    code += "; assert 'torch' not in sys.modules"
    ran = subprocess.run(
        [sys.executable, "-c", code, "run", vit.folder, "--data", tmp_path],
        capture_output=True,
        check=True,
    )
    model, processor = parts("vit")
    expected = model(**processor(picture(2), return_tensors="pt")).logits.softmax(1).max().item()
    last = json.loads(ran.stdout.splitlines()[2])
    assert (last["file"], last["score"]) == (
        str(tmp_path / "images/2.png"),
        pytest.approx(expected, abs=1e-4),
    )
    (tmp_path / "images/1.png").write_bytes(b"not an image")
    status, _, errors = depthc("run", vit.folder, "--data", index)
    assert status == 2
    assert "labels.jsonl, line 2: Cannot read the image" in errors
    assert "1.png" in errors


def test_boxes_are_the_processors_for_images_of_any_shape(any_speed, tmp_path, depthc):
    model, processor = parts("detr")
    model.save_pretrained(tmp_path / "detr")
    processor.save_pretrained(tmp_path / "detr")
    index = write(
        tmp_path / "data", 60, lambda n: {"boxes": [[2, 3, 20, 20]], "category_ids": [n % 2]}
    )
    promise = ["--max-drop=0.05", "--confidence=0.5"]
    assert (
        depthc("compile", tmp_path / "detr", "--data", index, *promise, "-o", tmp_path / "fast")[0]
        == 0
    )
    fast = load(tmp_path / "fast")
    assert fast.report["budget"]["holdout"]["metric"] == "map"
    dense = api.compile(tmp_path / "detr", None)
    for image in (picture(1, (50, 90)), picture(2, (64, 48))):
        (row,) = dense.encoder.encode([image])
        outputs = {name: array[0] for name, array in dense(**dense.encoder.feed([row])).items()}
        found = dense.task.read(outputs, row)
        original = model(**processor(image, return_tensors="pt"))
        (expected,) = processor.post_process_object_detection(original, 0, [image.size[::-1]])
        corners = np.hstack([found[:, :2], found[:, :2] + found[:, 2:4]])
        np.testing.assert_allclose(
            corners,
            expected["boxes"][expected["scores"].argsort(descending=True)].detach(),
            atol=0.01,
        )


def test_masks_are_the_processors_and_are_scored(tmp_path):
    model, processor = parts("segformer")
    index = write(tmp_path, 24, lambda number: {"mask": f"{number}.png"})
    masks = []
    for number in range(24):
        with torch.no_grad():
            outputs = model(**processor(picture(number), return_tensors="pt"))
        masks += processor.post_process_semantic_segmentation(outputs, [(30, 40)])
        Image.fromarray(masks[-1].numpy().astype(np.uint8) + 1).save(tmp_path / f"{number}.png")
    fast = depthc.train(
        model, index, processor=processor, policy=depthc.Chain("0-3"), epochs=0.2, learning_rate=0
    )
    holdout = fast.report["training"]["holdout"]
    assert (holdout["metric"], holdout["score"]) == ("miou", pytest.approx(1, abs=0.01))
    classes, counts = np.transpose(fast.predict(picture(0))[0]["runs"])
    assert (classes.repeat(counts) == masks[0].flatten().numpy()).mean() > 0.998


@pytest.mark.parametrize("size", [(50, 31), (9, 7), (4, 3), (1, 1), (3, 40)])
def test_a_mask_is_the_best_class_of_torchs_bilinear_logits_at_any_size(size):
    logits = torch.randn(1, 5, 7, 9, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.interpolate(logits, size[::-1], mode="bilinear")[0].argmax(0)
    image = SimpleNamespace(size=size)
    found = Segmenter(list("abcde"), 0).read({"logits": logits[0].numpy()}, image)
    np.testing.assert_array_equal(found, expected)


def test_budget_merges_patches_and_maps_their_depth(any_speed, tmp_path):
    torch.manual_seed(0)
    config = models.CONFIGS["vit"]()
    config.num_labels, config.initializer_range = 20, 0.1  # Too many classes for exits to learn.
    model = hf.ViTForImageClassification(config)
    folder = write(tmp_path, 100).parent
    budget = depthc.Budget(folder, min_agreement=0.8, confidence=0.5, tune=True)
    fast = depthc.compile(model.eval(), budget, processor=parts("vit")[1])
    found = fast.report["budget"]
    assert found["holdout"]["agreement"] >= 0.8
    assert found["flops_share"] < 0.9
    curve = depthc.Policy.load(fast.folder).curve
    assert any({depthc.Weights, depthc.Merge} <= set(map(type, p.rules)) for p in curve.points)


def test_training_through_merged_patches_and_top_tokens(tmp_path):
    model, processor = parts("vit")
    index = write(tmp_path, 40, lambda number: {"label": number % 3})
    rules = [depthc.Skip(0, depthc.SemanticGate(models.WIDTH), keep=0.5), depthc.Merge("1-2", 0.3)]
    fast = depthc.train(model, index, processor=processor, policy=rules, epochs=2, batch_size=8)
    weights, top, _ = depthc.Policy.load(fast.folder).rules
    assert top.gate.project.weight.abs().max() > 0
    assert any("1.attention" in name for name in weights.tensors)
    (first, *_) = fast.report["training"]["depth_maps"]
    assert np.shape(first["depths"]) == (4, 4)
    assert len(np.unique(first["depths"])) > 1
    assert "How deep each patch went" in (fast.folder / "report.html").read_text()
