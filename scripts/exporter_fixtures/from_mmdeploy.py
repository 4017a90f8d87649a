"""MMDeploy folders of a narrow FCN, with the masks of MMSegmentation's `inference_model`."""

import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch
from fixture import PHOTOS, model_folder, record
from torch_parts import balance

# mmcv-lite has no compiled operators. MMSegmentation imports them, but an FCN calls none.
sys.modules["mmcv.ops"] = MagicMock()

from mmdeploy.apis import build_task_processor  # noqa: E402
from mmdeploy.backend.sdk.export_info import export2SDK  # noqa: E402
from mmdeploy.core import RewriterContext, patch_model  # noqa: E402
from mmengine import Config  # noqa: E402
from mmseg.apis import inference_model, init_model  # noqa: E402


def model_config(resize: dict, head: dict) -> Config:
    pipeline = [
        {"type": "LoadImageFromFile"},
        {"type": "Resize", **resize},
        {"type": "LoadAnnotations"},
        {"type": "PackSegInputs"},
    ]
    preprocessor = {
        "type": "SegDataPreProcessor", "bgr_to_rgb": True, "size": (128, 128),
        "mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375],
    }  # fmt: skip
    backbone = {
        "type": "ResNetV1c", "depth": 18, "stem_channels": 8, "base_channels": 8, "num_stages": 1,
        "strides": [1], "dilations": [1], "out_indices": [0],
    }  # fmt: skip
    decode_head = {
        "type": "FCNHead", "in_channels": 8, "channels": 8, "num_convs": 1, "concat_input": False,
        "norm_cfg": {"type": "BN"}, "align_corners": False, **head,
    }  # fmt: skip
    model = {
        "type": "EncoderDecoder", "data_preprocessor": preprocessor, "backbone": backbone,
        "decode_head": decode_head, "test_cfg": {"mode": "whole"},
    }  # fmt: skip
    dataset = {"type": "CityscapesDataset", "pipeline": pipeline}
    return Config({
        "default_scope": "mmseg", "model": model, "data_preprocessor": preprocessor,
        "test_pipeline": pipeline, "test_dataloader": {"dataset": dataset},
    })  # fmt: skip


def deploy_config(size: tuple[int, int] | None, with_argmax: bool) -> Config:
    onnx = {
        "type": "onnx", "opset_version": 11, "save_file": "end2end.onnx", "input_shape": size,
        "input_names": ["input"], "output_names": ["output"],
    }  # fmt: skip
    if size is None:
        axes = {0: "batch", 2: "height", 3: "width"}
        onnx["dynamic_axes"] = {"input": axes, "output": axes}
    return Config({
        "onnx_config": onnx, "backend_config": {"type": "onnxruntime"},
        "codebase_config": {"type": "mmseg", "task": "Segmentation", "with_argmax": with_argmax},
    })  # fmt: skip


def make(
    name: str, resize: dict, head: dict, static: bool = False, with_argmax: bool = True
) -> None:
    torch.manual_seed(0)
    folder, net = model_folder(name), init_model(model_config(resize, head), device="cpu")

    def predict(photo: Path):
        return inference_model(net, str(photo)).pred_sem_seg.data[0]

    balance(net, net.decode_head.conv_seg, lambda: [predict(photo) for photo in PHOTOS])
    record(name, predict)
    deploy = deploy_config(resize["scale"] if static else None, with_argmax)
    export2SDK(deploy, model_config(resize, head), str(folder), pth="fcn.pth", device="cpu")
    # These are the steps of MMDeploy's torch2onnx, which cannot ask for PyTorch's older exporter.
    task = build_task_processor(model_config(resize, head), deploy, "cpu")
    data, tensor = task.create_input(
        str(PHOTOS[0]), deploy.onnx_config.input_shape, net.data_preprocessor
    )
    patched = patch_model(net, cfg=deploy, backend="onnxruntime")
    with RewriterContext(deploy, backend="onnxruntime", opset=11):
        forward = patched.forward
        patched.forward = lambda pixels: forward(pixels, data["data_samples"], mode="predict")
        torch.onnx.export(
            patched, (tensor,), folder / "end2end.onnx", input_names=["input"], opset_version=11,
            output_names=["output"], dynamic_axes=deploy.onnx_config.get("dynamic_axes"), dynamo=False,
        )  # fmt: skip


if __name__ == "__main__":
    KEPT, STRETCHED = {"scale": (400, 125), "keep_ratio": True}, {"scale": (160, 128)}
    make("mmdeploy-keep-ratio", KEPT, {"num_classes": 5})
    make(
        "mmdeploy-align-corners", STRETCHED, {"num_classes": 5, "align_corners": True}, static=True
    )
    make("mmdeploy-one-channel", KEPT, {"num_classes": 2, "out_channels": 1, "threshold": 0.3})
    make("mmdeploy-logits", KEPT, {"num_classes": 5, "align_corners": True}, with_argmax=False)
