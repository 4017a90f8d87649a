"""Rebuild model_store/portrait/model.onnx from MediaPipe's selfie segmenter, and check it.

pip install tflite ai-edge-litert onnx onnxruntime pillow scikit-image
pip download --no-deps mediapipe==0.10.21
python scripts/build_portrait.py mediapipe-0.10.21-*.whl
"""

import hashlib
import os
import sys
import zipfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import tflite
from ai_edge_litert.interpreter import Interpreter
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from skimage import data

MEMBER = "mediapipe/modules/selfie_segmentation/selfie_segmentation.tflite"
SHA256 = "9ee168ec7c8f2a16c56fe8e1cfbc514974cbbb7e434051b455635f1bd1462f5c"
FOLDER = Path(__file__).parents[1] / "model_store" / "portrait"
PLAIN = {"RELU": "Relu", "LOGISTIC": "Sigmoid", "ADD": "Add", "MUL": "Mul"}
TYPES = {
    tflite.TensorType.FLOAT32: np.float32,
    tflite.TensorType.FLOAT16: np.float16,
    tflite.TensorType.INT32: np.int32,
}


class Converter:
    """TFLite's NHWC operators as ONNX nodes in NCHW."""

    def __init__(self, content):
        self.model = tflite.Model.GetRootAsModel(content, 0)
        self.source = self.model.Subgraphs(0)
        self.nodes, self.weights, self.dequantized = [], [], {}

    def name(self, index):
        ends = {self.source.Inputs(0): "x", self.source.Outputs(0): "person"}
        return ends.get(index, f"t{index}")

    def shape(self, index):
        return self.source.Tensors(index).ShapeAsNumpy().tolist()

    def value(self, index):
        tensor = self.source.Tensors(self.dequantized.get(index, index))
        raw = self.model.Buffers(tensor.Buffer()).DataAsNumpy()
        return raw.view(TYPES[tensor.Type()]).reshape(self.shape(index))

    def constant(self, array, dtype=np.float32):
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(array, dtype), name))
        return name

    def add(self, op, inputs, output, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [output], **attributes))

    def convolution(self, operator, inputs, output, depthwise):
        options = tflite.DepthwiseConv2DOptions() if depthwise else tflite.Conv2DOptions()
        options.Init(operator.BuiltinOptions().Bytes, operator.BuiltinOptions().Pos)
        assert options.FusedActivationFunction() == tflite.ActivationFunctionType.NONE
        kernel = self.value(inputs[1]).transpose((3, 0, 1, 2) if depthwise else (0, 3, 1, 2))
        strides = [options.StrideH(), options.StrideW()]
        before, after = self.shape(inputs[0])[1:3], self.shape(output)[1:3]
        # TFLite's SAME puts the odd pixel of padding at the end.
        total = np.maximum(0, (np.array(after) - 1) * strides + kernel.shape[2:] - before)
        self.add(
            "Conv",
            [self.name(inputs[0]), self.constant(kernel), self.constant(self.value(inputs[2]))],
            self.name(output),
            kernel_shape=kernel.shape[2:],
            strides=strides,
            pads=[*(total // 2).tolist(), *(total - total // 2).tolist()],
            group=len(kernel) if depthwise else 1,
        )

    def convert(self, operator):
        kind = tflite.opcode2name(self.model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode())
        inputs, output = operator.InputsAsNumpy().tolist(), operator.Outputs(0)
        x, y = self.name(inputs[0]), self.name(output)
        if kind == "DEQUANTIZE":
            self.dequantized[output] = inputs[0]
        elif kind in PLAIN:
            self.add(PLAIN[kind], [self.name(index) for index in inputs], y)
        elif kind in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            self.convolution(operator, inputs, output, depthwise=kind != "CONV_2D")
        elif kind == "HARD_SWISH":  # an operator of its own only from opset 14
            self.add("HardSigmoid", [x], f"{y}_gate", alpha=1 / 6, beta=0.5)
            self.add("Mul", [x, f"{y}_gate"], y)
        elif kind == "AVERAGE_POOL_2D" and self.shape(output)[1:3] == [1, 1]:
            self.add("GlobalAveragePool", [x], y)
        elif kind == "RESIZE_BILINEAR":
            sizes = self.constant(np.take(self.shape(output), [0, 3, 1, 2]), np.int64)
            self.add("Resize", [x, "", "", sizes], y, mode="linear")
        elif kind == "CUSTOM":  # Convolution2DTransposeBias
            kernel = self.constant(self.value(inputs[1]).transpose(3, 0, 1, 2))
            bias = self.constant(self.value(inputs[2]))
            self.add("ConvTranspose", [x, kernel, bias], y, kernel_shape=[2, 2], strides=[2, 2])
        else:
            raise ValueError(f"no rule for {kind}")

    def build(self):
        for index in range(self.source.OperatorsLength()):
            self.convert(self.source.Operators(index))
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 3, 256, 256])
        y = helper.make_tensor_value_info("person", TensorProto.FLOAT, [1, 1, 256, 256])
        graph = helper.make_graph(self.nodes, "portrait", [x], [y], self.weights)
        opsets = [helper.make_opsetid("", 13)]
        return helper.make_model(
            graph, ir_version=8, opset_imports=opsets, producer_name="segserve"
        )


def largest_difference(content, model, photo):
    pixels = np.asarray(photo.resize((256, 256)), np.float32)[None] / 255
    lite = Interpreter(model_content=content)
    lite.allocate_tensors()
    lite.set_tensor(lite.get_input_details()[0]["index"], pixels)
    lite.invoke()
    expected = lite.get_tensor(lite.get_output_details()[0]["index"])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    actual = session.run(None, {"x": pixels.transpose(0, 3, 1, 2)})[0]
    return np.abs(actual[0, 0] - expected[0, :, :, 0]).max()


def main(wheel):
    content = zipfile.ZipFile(wheel).read(MEMBER)
    if hashlib.sha256(content).hexdigest() != SHA256:
        sys.exit(f"{MEMBER} is not the expected file")
    model = Converter(content).build()
    onnx.checker.check_model(model, full_check=True)
    photo = Image.fromarray(data.astronaut())
    difference = largest_difference(content, model, photo)
    print(f"largest difference from LiteRT: {difference:.1e}")
    if difference > 2e-4:
        sys.exit("the rebuilt graph differs from the original")
    onnx.save(model, FOLDER / "model.onnx")
    photo.save(FOLDER / "astronaut.jpg", quality=92)


if __name__ == "__main__":
    main(sys.argv[1])
