"""Export SAM or SAM 2 from transformers, as a folder for segserve add.

    pip install 'segserve[sam]'
    python -m segserve.tools.export_sam facebook/sam2.1-hiera-tiny sam2
    segserve add sam2

The decoder takes a batch of prompts for one photo. A box is two points, labelled 2 and 3.
This file imports nothing of segserve, so it also runs as a script where only PyTorch is set up.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

MODEL_TYPES = ("sam", "sam2", "sam2_video")
_FEATURES = {
    "sam": ["image_embeddings"],
    "sam2": ["high_res_feats_0", "high_res_feats_1", "image_embed"],
}
_PACKAGES = ("torch", "transformers", "onnxscript")


class ExportError(Exception):
    """A reason why the model was not exported, with its fix."""


def export(source: str, folder: Path) -> None:
    """`source` is a model's name on the hub, or a folder that `save_pretrained` wrote."""
    import torch

    model, generation = _load(source)
    features, side = _FEATURES[generation], model.config.prompt_encoder_config.image_size
    decode = _decode_sam if generation == "sam" else _decode_sam2
    _copy_preprocessing(source, folder)

    image = torch.zeros(1, 3, side, side)
    with torch.no_grad():
        embeddings = _encode(model, image)
    torch.onnx.export(
        _as_module(model, _encode),
        (image,),
        folder / "encoder.onnx",
        input_names=["image"],
        output_names=features,
        verbose=False,
    )

    # The exporter would fix an axis whose example has the length 1, or tie two of equal length.
    points, labels = torch.zeros(2, 3, 2), torch.ones(2, 3, dtype=torch.int64)
    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    torch.onnx.export(
        _as_module(model, decode),
        (points, labels, *embeddings),
        folder / "decoder.onnx",
        input_names=["point_coords", "point_labels", *features],
        output_names=["low_res_masks", "iou_predictions"],
        dynamic_shapes=((free, free, *[None] * len(features)),),
        verbose=False,
    )


def _load(source: str) -> tuple[Any, str]:
    from transformers import PreTrainedConfig, Sam2Model, SamModel

    kind = PreTrainedConfig.get_config_dict(source)[0].get("model_type")
    if kind not in MODEL_TYPES:
        raise ExportError(
            f"the model_type in the config.json of {source} is {kind}; give a SAM or SAM 2 in "
            "transformers' format, such as facebook/sam2.1-hiera-tiny or facebook/sam-vit-base"
        )
    loader, generation = (SamModel, "sam") if kind == "sam" else (Sam2Model, "sam2")
    # PyTorch's exporter fails on the strides of the first SAM's fused attention.
    attention = "eager" if kind == "sam" else "sdpa"
    model, report = loader.from_pretrained(
        source, dtype="float32", attn_implementation=attention, output_loading_info=True
    )
    if report["missing_keys"]:  # transformers fills these with random numbers.
        raise ExportError(
            f"{source} has no weights for {min(report['missing_keys'])}; give a whole checkpoint"
        )
    return model, generation


def _copy_preprocessing(source: str, folder: Path) -> None:
    from transformers import ImageProcessingMixin

    settings = ImageProcessingMixin.get_image_processor_dict(source)[0]
    (folder / "preprocessor_config.json").write_text(json.dumps(settings, indent=2))


def _as_module(model: Any, function: Any) -> Any:
    import torch

    class Graph(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            return function(self.model, *inputs)

    return Graph().eval()


def _encode(model: Any, image: Any) -> tuple[Any, ...]:
    embeddings = model.get_image_embeddings(image)
    if isinstance(embeddings, list):
        return tuple(each.contiguous() for each in embeddings)
    return (embeddings.contiguous(),)


def _decode_sam2(model: Any, points: Any, labels: Any, *embeddings: Any) -> tuple[Any, Any]:
    """SAM 2 knows the corners' labels, and always adds a padding point."""
    given = {"input_points": points[None], "input_labels": labels[None]}
    result = model(**given, image_embeddings=list(embeddings))
    return result.pred_masks[0], result.iou_scores[0]


def _decode_sam(model: Any, points: Any, labels: Any, embeddings: Any) -> tuple[Any, Any]:
    """As in the official export, the caller adds a padding point to a prompt with no box."""
    encoder = model.prompt_encoder
    tokens = encoder._embed_points(points[None], labels[None], pad=False)
    for corner in (2, 3):
        tokens = tokens + encoder.point_embed[corner].weight * (labels == corner)[None, ..., None]
    no_mask = encoder.no_mask_embed.weight.reshape(1, -1, 1, 1)
    positions = model.get_image_wide_positional_embeddings()
    masks, scores = model.mask_decoder(embeddings, positions, tokens, no_mask, True)
    return masks[0], scores[0]


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m segserve.tools.export_sam", description="Export SAM or SAM 2 for segserve add."
    )
    parser.add_argument("model", help="a name on the Hugging Face hub, or a checkpoint's folder")
    parser.add_argument("folder", type=Path, help="a new folder")
    arguments = parser.parse_args()
    folder = arguments.folder
    # The hub's client reads these as it is imported. Without them it reports its use, and asks
    # a service to convert old checkpoints.
    os.environ.update(
        HF_HUB_DISABLE_TELEMETRY="1", DISABLE_SAFETENSORS_CONVERSION="1", ORT_DISABLE_TELEMETRY="1"
    )
    try:
        for package in _PACKAGES:
            __import__(package)
    except ImportError as error:
        sys.exit(f"{error}; pip install 'segserve[sam]'")
    try:
        if folder.exists():
            raise ExportError(f"{folder} exists; choose a new folder")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            unfinished = Path(scratch, "export")
            unfinished.mkdir()
            export(arguments.model, unfinished)
            unfinished.rename(folder)
    except (ExportError, OSError) as error:
        sys.exit(f"nothing was exported: {error}")
    print(f"wrote {folder}; now run: segserve add {folder}")


if __name__ == "__main__":
    main()
