"""transformers' own answers for a SAM. It runs as a script, in a Python that has PyTorch.

sam_reference.py MODEL PHOTO PROMPTS.json FOLDER writes answers.npz and traced.onnx, a decoder with
input_boxes. For the MODEL "tiny", it first saves a small first-generation SAM with random weights.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate, pad
from transformers import Sam2Model, SamConfig, SamModel

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def tiny_sam(folder):
    config = SamConfig.from_pretrained(Path(__file__).parents[1] / "fixtures/hf-sam")
    torch.manual_seed(0)
    model = SamModel(config)
    for layer in model.modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    model.shared_image_embedding.positional_embedding.data.normal_()
    model.save_pretrained(folder)
    processor = {"image_processor_type": "SamImageProcessor", "size": {"longest_edge": 256}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | {"pad_size": 256}))
    return SamModel.from_pretrained(folder)


def prepared(photo, side, stretches):
    """The processors' steps, since their classes need torchvision. Also the photo's new size."""
    if stretches:
        pixels = torch.from_numpy(np.array(photo)).permute(2, 0, 1)[None]
        pixels = interpolate(pixels, (side, side), mode="bilinear", antialias=True)
    else:
        size = [int(length * side / max(photo.size) + 0.5) for length in photo.size]
        pixels = np.array(photo.resize(size, Image.Resampling.BILINEAR))
        pixels = torch.from_numpy(pixels).permute(2, 0, 1)[None]
    height, width = pixels.shape[2:]
    return pad((pixels / 255 - MEAN) / STD, (0, side - width, 0, side - height)), (width, height)


def answer(model, embeddings, prompt, photo, size, side):
    scale, given = torch.tensor(size) / torch.tensor(photo.size), {}
    inside, outside = prompt.get("points", []), prompt.get("negative_points", [])
    if inside:
        given["input_points"] = (torch.tensor(inside + outside) * scale)[None, None]
        given["input_labels"] = torch.tensor([[[1] * len(inside) + [0] * len(outside)]])
    for x, y, width, height in prompt.get("boxes", []):
        corners = torch.tensor([[x, y], [x + width, y + height]])
        given["input_boxes"] = (corners * scale).reshape(1, 1, 4)
    result = model(image_embeddings=embeddings, **given)
    logits = result.pred_masks[0][:, [result.iou_scores.argmax()]]
    if isinstance(model, SamModel):
        logits = interpolate(logits, (side, side), mode="bilinear")[..., : size[1], : size[0]]
    mask = interpolate(logits, photo.size[::-1], mode="bilinear")[0, 0] > 0
    return mask.numpy(), float(result.iou_scores.max())


def trace(model, embeddings, path):
    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, points, labels, boxes, *maps):
            result = self.model(None, points, labels, boxes, image_embeddings=list(maps))
            return result.iou_scores, result.pred_masks

    prompts = {
        "input_points": torch.zeros(1, 1, 2, 2),
        "input_labels": torch.ones(1, 1, 2, dtype=torch.int64),
        "input_boxes": torch.zeros(1, 1, 4),
    }
    torch.onnx.export(
        Decoder().eval(),
        (*prompts.values(), *embeddings),
        path,
        input_names=[*prompts, "high_res_feats_0", "high_res_feats_1", "image_embed"],
        output_names=["iou_scores", "pred_masks"],
        dynamic_axes={"input_points": {2: "points"}, "input_labels": {2: "points"}},
        dynamo=False,
    )


@torch.no_grad()
def main(name, photo, prompts, folder):
    folder, photo = Path(folder), Image.open(photo).convert("RGB")
    is_sam_2 = name != "tiny"
    model = Sam2Model.from_pretrained(name) if is_sam_2 else tiny_sam(folder / "tiny")
    side = model.config.prompt_encoder_config.image_size
    pixels, size = prepared(photo, side, is_sam_2)
    embeddings = model.get_image_embeddings(pixels)
    answers = [
        answer(model, embeddings, prompt, photo, size, side)
        for prompt in json.loads(Path(prompts).read_text())
    ]
    masks, scores = zip(*answers, strict=True)
    np.savez(folder / "answers.npz", masks=masks, scores=scores)
    if is_sam_2:
        trace(model, embeddings, folder / "traced.onnx")


if __name__ == "__main__":
    main(*sys.argv[1:])
