"""Ascend's AIPP: the config that normalises on the NPU, and the atc command that builds it in."""

import math
import shlex
from dataclasses import dataclass

import numpy as np

from segserve.errors import SetupError, printable
from segserve.geometry import Size
from segserve.imaging.preprocess.geometry_ops import Pad
from segserve.imaging.preprocess.preprocessor import Preprocessor
from segserve.runtime.input_spec import InputSpec

_MOST_SIDE = 4096
_MOST_FP16 = 65504
_DVPP_STRIDE = 16
# BT.601 at full range, which is what a JPEG holds, times 256.
_YUV_TO_RGB = ((256, 0, 359), (256, -88, -183), (256, 454, 0))
_YUV_BIAS = (0, 128, 128)
Fields = dict[str, object]


@dataclass(frozen=True)
class AippTarget:
    """The model, input size and pixel source that an AIPP config is written for."""

    preprocessor: Preprocessor
    input: InputSpec
    size: Size
    dvpp: bool


def config(target: AippTarget, onnx: str, name: str, soc_version: str | None) -> str:
    _check(target)
    size, spec = target.size, target.input
    source = _dvpp(target) if target.dvpp else _opencv(target)
    fields = {"aipp_mode": "static"} | source | _normalize(target.preprocessor)
    command = [
        "atc",
        f"--model={onnx}",
        "--framework=5",
        f"--output={name}",
        "--input_format=NCHW",
        f"--input_shape={spec.name}:{spec.batch or 1},{spec.channels},{size.height},{size.width}",
        "--insert_op_conf=aipp.cfg",
    ]
    soc = shlex.quote(soc_version) if soc_version else "<SOC_VERSION>"
    hint = "" if soc_version else "; <SOC_VERSION> is Ascend and the chip's name in npu-smi info"
    comments = [
        _feed(target, fields),
        f"Save this as aipp.cfg{hint}:",
        f"{shlex.join(command)} --soc_version={soc}",
    ]
    lines = [
        f"    {key}: {str(value).lower() if isinstance(value, bool) else value}"
        for key, value in fields.items()
    ]
    return "\n".join([*(f"# {printable(text)}" for text in comments), "aipp_op {", *lines, "}"])


def _check(target: AippTarget) -> None:
    spec, size = target.input, target.size
    name = target.preprocessor.whole_image_step
    if name:
        raise SetupError(f"AIPP cannot do {name}, whose factor depends on the image")
    for step in target.preprocessor.steps:
        if any(isinstance(op, Pad) for op in step.plan(size)):
            raise SetupError(
                f"AIPP cannot do {type(step).__name__}: it pads at most 32 pixels a side, after normalising. "
                "Pad on the host, and ask for the rest with --mean, --std and --size and no model"
            )
    if spec.takes_pixels:
        raise SetupError(
            "this graph takes uint8 and normalises by itself, so AIPP would do it twice; "
            "use the unfolded model"
        )
    if spec.channels not in (1, 3):
        raise SetupError(
            f"AIPP feeds grey or colour images, and this graph takes {spec.channels} bands"
        )
    if spec.layout != "NCHW":
        raise SetupError(
            "this graph takes NHWC, and AIPP feeds an ONNX model NCHW; export it as NCHW"
        )
    if spec.fitted(size) != size:
        raise SetupError(f"the graph fixes its input at {spec.fitted(size)}, not {size}")
    if max(size) > _MOST_SIDE:
        raise SetupError(f"AIPP takes at most {_MOST_SIDE} pixels a side, not {size}")
    if target.dvpp and (size.width % 2 or size.height % 2):
        raise SetupError(f"YUV420SP needs an even width and height, not {size}; use RGB888")
    if target.dvpp and spec.channels == 1:
        raise SetupError("YUV420SP is for three-channel models; leave --input-format out")


def _feed(target: AippTarget, fields: Fields) -> str:
    if target.dvpp:
        return (
            f"Feed NV12 from DVPP (JPEGD, then VPC to {target.size}), "
            f"with a width stride of {fields['src_image_size_w']}."
        )
    order = "grey" if target.input.channels == 1 else "BGR, as cv2.imread gives it"
    return f"Feed uint8 HWC from OpenCV, resized to {target.size}, in {order}."


def _opencv(target: AippTarget) -> Fields:
    grey = target.input.channels == 1
    return {
        "input_format": "YUV400_U8" if grey else "RGB888_U8",
        "src_image_size_w": target.size.width,
        "src_image_size_h": target.size.height,
        "csc_switch": False,
        "rbuv_swap_switch": not (grey or target.preprocessor.bgr),
    }


def _dvpp(target: AippTarget) -> Fields:
    width, height = target.size
    stride = math.ceil(width / _DVPP_STRIDE) * _DVPP_STRIDE
    fields: Fields = {
        "input_format": "YUV420SP_U8",
        "src_image_size_w": stride,
        "src_image_size_h": height,
    }
    if stride != width:  # DVPP pads its rows, and the padding must not reach the network.
        fields |= {"crop": True, "load_start_pos_w": 0, "load_start_pos_h": 0}
        fields |= {"crop_size_w": width, "crop_size_h": height}
    # Here the swap would exchange U and V, so the matrix orders the channels. Zeros are written
    # too, since an entry that is left out takes a default that is not zero.
    fields |= {"csc_switch": True, "rbuv_swap_switch": False}
    rows = reversed(_YUV_TO_RGB) if target.preprocessor.bgr else _YUV_TO_RGB
    fields |= {
        f"matrix_r{r}c{c}": value for r, row in enumerate(rows) for c, value in enumerate(row)
    }
    return fields | {f"input_bias_{index}": bias for index, bias in enumerate(_YUV_BIAS)}


def _normalize(preprocessor: Preprocessor) -> Fields:
    """AIPP computes (pixel - mean - min) * var_reci. Its mean is an integer, so min takes ours."""
    scale = preprocessor.normalize.scale
    least = np.round(-preprocessor.normalize.offset / scale, 9) + 0.0  # The sum turns -0 into 0.
    if least.min() < 0 or least.max() > 255:
        raise SetupError(
            "AIPP cannot do this Normalize: min_chn is 255 * mean, so mean must be from 0 to 1"
        )
    if np.abs(scale).max() * 255 > _MOST_FP16:
        raise SetupError(
            "AIPP cannot do this Normalize: std is so small that the result overflows fp16"
        )
    columns = {"mean_chn": np.zeros_like(scale), "min_chn": least, "var_reci_chn": scale}
    return {
        f"{name}_{index}": np.format_float_positional(value, 10, trim="-")
        for name, values in columns.items()
        for index, value in enumerate(values)
    }
