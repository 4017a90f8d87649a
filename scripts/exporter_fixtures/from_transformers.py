"""Hugging Face folders, with the masks of `post_process_semantic_segmentation`."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from fixture import NAMES, PHOTOS, model_folder, record, rgb
from torch import Tensor, nn
from torch_parts import StandIn, balance, export

# isort: split
# The fixture module has switched the hub off by now.
import transformers
from optimum.exporters.onnx import main_export

QUERY_OUTPUTS = ("class_queries_logits", "masks_queries_logits")


class QueryStandIn(nn.Module):
    """Answers as MaskFormer does: a class and a mask for each query."""

    def __init__(self, classes: int, queries: int = 7) -> None:
        super().__init__()
        self.masks = StandIn(queries)
        self.head = self.masks.head
        self.classify = nn.Linear(3, queries * (classes + 1))
        # Two queries share a class and one has none, so the sum over queries matters.
        self.classify.bias += (
            3 * torch.eye(classes + 1)[torch.arange(queries) % (classes + 1)].ravel()
        )
        self.shape = (-1, queries, classes + 1)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return self.classify(pixels.mean((2, 3))).reshape(self.shape), self.masks(pixels)


def labels(names: list[str]) -> dict:
    return {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}


def tensor(processor, photo: Path) -> Tensor:
    return processor(rgb(photo), return_tensors="pt").pixel_values


def mask(processor, outputs, photo: Path) -> Tensor:
    return processor.post_process_semantic_segmentation(outputs, [rgb(photo).size[::-1]])[0]


def segformer() -> None:
    torch.manual_seed(0)
    config = transformers.SegformerConfig(
        num_encoder_blocks=2, depths=[1, 1], sr_ratios=[2, 1], hidden_sizes=[8, 16],
        patch_sizes=[7, 3], strides=[4, 2], num_attention_heads=[1, 2], mlp_ratios=[2, 2],
        decoder_hidden_size=16, **labels(NAMES),
    )  # fmt: skip
    net = transformers.SegformerForSemanticSegmentation(config)
    processor = transformers.SegformerImageProcessor(size={"height": 128, "width": 160})
    balance(net, net.decode_head.classifier, lambda: [net(tensor(processor, p)) for p in PHOTOS])
    with tempfile.TemporaryDirectory() as checkpoint:
        net.save_pretrained(checkpoint)
        processor.save_pretrained(checkpoint)
        main_export(checkpoint, model_folder("hf-segformer"), task="semantic-segmentation")
    record("hf-segformer", lambda p: mask(processor, net(tensor(processor, p)), p), classes=NAMES)


def stand_in(name: str, architecture: str, settings: dict, names: list[str] = NAMES) -> None:
    """`settings` holds a processor's arguments, or the whole file of an old release."""
    family, folder = architecture.rpartition("For")[0], model_folder(name)
    config = getattr(transformers, f"{family}Config")(architectures=[architecture], **labels(names))
    config.save_pretrained(folder)
    if "feature_extractor_type" in settings:
        (folder / "preprocessor_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    else:
        getattr(transformers, f"{family}ImageProcessor")(**settings).save_pretrained(folder)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, use_fast=False)
    if family.startswith("Mask"):
        net, outputs = QueryStandIn(len(names)), QUERY_OUTPUTS
    else:
        net, outputs = StandIn(len(names), full_size=family == "DPT"), ("logits",)
    balance(net, net.head, lambda: [net(tensor(processor, photo)) for photo in PHOTOS])
    if family.startswith("Mask"):
        # A trained model has pixels that no query claims, where the tiniest scores pick the class.
        net.head.bias -= 19
    export(net, tensor(processor, PHOTOS[0]), folder / "model.onnx", "pixel_values", outputs)

    def predict(photo: Path) -> Tensor:
        values = net(tensor(processor, photo))
        values = values if isinstance(values, tuple) else (values,)
        return mask(processor, SimpleNamespace(**dict(zip(outputs, values, strict=True))), photo)

    record(name, predict, classes=names)


def main() -> None:
    segformer()
    stand_in(
        "hf-dpt-keep-ratio",
        "DPTForSemanticSegmentation",
        {
            "size": {"height": 150, "width": 150},
            "keep_aspect_ratio": True,
            "ensure_multiple_of": 14,
        },
    )
    stand_in(
        "hf-mask2former",
        "Mask2FormerForUniversalSegmentation",
        # The longest edge binds for the standing photo only.
        {"size": {"shortest_edge": 129, "longest_edge": 195}},
    )
    stand_in(
        "hf-maskformer",
        "MaskFormerForInstanceSegmentation",
        {"size": {"shortest_edge": 120, "longest_edge": 400}},
    )
    stand_in(
        "hf-beit",
        "BeitForSemanticSegmentation",
        {"size": {"height": 144, "width": 144}, "do_center_crop": False},
        # With more than ten classes, ids that are sorted as text give the wrong names.
        [*NAMES, "door", "sign", "bus", "sand", "river", "fence", "lamp"],
    )
    stand_in(
        "hf-old-segformer",
        "SegformerForSemanticSegmentation",
        {"feature_extractor_type": "SegformerFeatureExtractor", "size": 136, "reduce_labels": True},
    )


if __name__ == "__main__":
    main()
