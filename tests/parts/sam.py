"""Tiny encoders and decoders with the interfaces of SAM's exports."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from parts.graphs import Net

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
SIDE, CELLS = 128, 32
FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64


def save(path, net, inputs, outputs):
    """`inputs` maps a name to its type and shape, and `outputs` to its tensor."""
    named = [helper.make_node("Identity", [tensor], [name]) for name, tensor in outputs.items()]
    declared = [helper.make_tensor_value_info(name, *about) for name, about in inputs.items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(net.nodes + named, "tiny", declared, results, net.weights)
    path.parent.mkdir(parents=True, exist_ok=True)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opsets), path)


def encoder(folder, names=("image_embeddings",), divisor=None, normalizes=False):
    """Each output is the mean colour of its cells. The graph may scale its pixels by itself."""
    net = Net()
    if divisor:
        net.then("Div", float(divisor))
    if normalizes:
        net.then("Sub", MEAN[:, None, None]).then("Div", STD[:, None, None])
    outputs = {}
    for level, name in enumerate(names):
        stride = SIDE // CELLS << level
        weights = np.eye(3)[:, :, None, None] * np.ones((stride, stride)) / stride**2
        outputs[name] = net.node("Conv", net.last, weights, strides=[stride, stride])
    save(folder / "encoder.onnx", net, {"x": (FLOAT, [1, 3, SIDE, SIDE])}, outputs)


def _maps(names):
    return {name: (FLOAT, [1, 3, CELLS >> i, CELLS >> i]) for i, name in enumerate(names)}


def _like_clicked(net, colours, points, frame, readable=True):
    """Logits for the cells that have the colour under the first point."""
    first = net.node("Slice", net.node("Reshape", points, [-1]), [0], [2])
    if readable:
        grid = net.node("Sub", net.node("Mul", first, 2 / frame), 1.0)
        clicked = net.node("GridSample", colours, net.node("Reshape", grid, [1, 1, 1, 2]))
    else:
        cell = net.node("Cast", net.node("Mul", first, CELLS / frame), to=INT64)
        row = net.node("Gather", colours, net.node("Gather", cell, [1]), axis=2)
        clicked = net.node("Gather", row, net.node("Gather", cell, [0]), axis=3)
    return net.node("Sub", 0.4, net.node("ReduceL2", net.node("Sub", colours, clicked), axes=[1]))


def colour_decoder(folder, frame=SIDE, readable=True, output="low_res_masks", rows=CELLS):
    """The official interface. The object is all that has the clicked colour, in the first `rows`."""
    net, maps = Net(), _maps(["image_embeddings"])
    masks = _like_clicked(net, "image_embeddings", "point_coords", frame, readable)
    inputs = {"point_coords": (FLOAT, [1, "n", 2]), "point_labels": (FLOAT, [1, "n"])}
    masks = net.node("Slice", masks, [0], [rows], [2])
    outputs = {output: masks, "iou_predictions": net.tensor([[0.9]])}
    save(folder / "decoder.onnx", net, inputs | maps, outputs)


def brightness_decoder(folder, points="n"):
    """It ignores its prompt. The score is the greatest value that the first layer saw in red."""
    net = Net()
    red = net.node("Slice", "image_embeddings", [0], [1], [1])
    greatest = net.node("Reshape", net.node("ReduceMax", red), [1, 1])
    inputs = {"point_coords": (FLOAT, [1, points, 2]), "point_labels": (FLOAT, [1, points])}
    outputs = {"low_res_masks": net.node("Sub", red, 0.5), "iou_predictions": greatest}
    save(folder / "decoder.onnx", net, inputs | _maps(["image_embeddings"]), outputs)


_RADII, _SLOPES = np.array([9.0, 21.0, 45.0]), np.array([0.5, 12.0, 6.0])
_CENTRES = (np.indices((CELLS, CELLS))[::-1] + 0.5) * SIDE / CELLS
_BASE_SCORES, _SCORE_STEPS = np.array([0.93, 0.86, 0.83]), np.array([[4.1e-4], [1.3e-4]])


def cones(points):
    """The scores and logits of `cone_decoder`: three discs around each click, the first blurred."""
    distances = np.linalg.norm(_CENTRES - points[..., None, None], axis=1, keepdims=True)
    logits = (_RADII[:, None, None] - distances) * _SLOPES[:, None, None]
    return _BASE_SCORES + points @ _SCORE_STEPS, logits.astype(np.float32)


def cone_decoder(folder, batch):
    """The official interface, with `batch` as its first axis."""
    net = Net()
    points = net.node("Gather", "point_coords", 0, axis=1)
    steps = net.node("Sub", net.node("Unsqueeze", points, [2, 3]), _CENTRES)
    inside = net.node("Sub", _RADII[:, None, None], net.node("ReduceL2", steps, axes=[1]))
    nothing = net.node("Mul", net.node("ReduceMax", "image_embeddings"), 0.0)
    masks = net.node("Add", net.node("Mul", inside, _SLOPES[:, None, None]), nothing)
    gains = net.node("ReduceSum", net.node("Mul", points, _SCORE_STEPS.T), [1])
    inputs = {"point_coords": (FLOAT, [batch, "n", 2]), "point_labels": (FLOAT, [batch, "n"])}
    outputs = {"low_res_masks": masks, "iou_predictions": net.node("Add", gains, _BASE_SCORES)}
    save(folder / "decoder.onnx", net, inputs | _maps(["image_embeddings"]), outputs)


SAM_2_MAPS = {
    "samexporter": ("high_res_feats_0", "high_res_feats_1", "image_embed"),
    "onnxruntime": ("image_features_0", "image_features_1", "image_embeddings"),
    "traced": ("image_embeddings.0", "image_embeddings.1", "image_embeddings.2"),
    "empty tensors": ("image_embeddings.0", "image_embeddings.1", "image_embeddings.2"),
}


def sam_2(folder, layout):
    """The object has the first token's colour, and the score is a tenth of the count of tokens."""
    net, names = Net(), SAM_2_MAPS[layout]
    encoder(folder, names)
    is_official = layout in ("samexporter", "onnxruntime")
    inputs, tokens = (_official_tokens if is_official else _transformers_tokens)(net, layout)
    masks = _like_clicked(net, names[0], tokens, SIDE)
    count = net.node("Cast", net.node("Shape", tokens, start=-2, end=-1), to=FLOAT)
    scores = net.node("Mul", count, np.full((1, 1), 0.1))
    if not is_official:
        outputs = {"iou_scores": scores, "pred_masks": masks}
        outputs = {name: net.node("Unsqueeze", each, [0]) for name, each in outputs.items()}
    else:
        mask, flag = list(inputs)[2:4]
        masks = net.node("Add", masks, net.node("Mul", mask, flag))
        outputs = {"masks": masks, "iou_predictions": scores}
    if layout == "onnxruntime":
        outputs |= {"masks": net.node("Greater", masks, 0.0), "low_res_masks": masks}
    save(folder / "decoder.onnx", net, inputs | _maps(names), outputs)


def _official_tokens(net, layout):
    is_ort = layout == "onnxruntime"
    mask = "input_masks" if is_ort else "mask_input"
    inputs = {
        "point_coords": (FLOAT, ["l", "n", 2]),
        "point_labels": (INT32 if is_ort else FLOAT, ["l", "n"]),
        mask: (FLOAT, ["l", 1, CELLS, CELLS]),
        f"has_{mask}": (FLOAT, ["l"]),
    }
    if is_ort:
        inputs["original_image_size"] = (INT32, [2])
    return inputs, net.node("Pad", "point_coords", [0, 0, 0, 0, 1, 0])


def _transformers_tokens(net, layout):
    inputs = {
        "input_points": (FLOAT, [1, 1, "n", 2]),
        "input_labels": (INT64, [1, 1, "n"]),
        "input_boxes": (FLOAT, [1, "k", 4]),
    }
    one_more = [0, 0, 0, 0, 0, 0, 1, 0]
    if layout == "traced":  # The padding token comes with the box.
        box = net.node("Pad", net.node("Reshape", "input_boxes", [0, 0, 2, 2]), one_more)
        return inputs, net.node("Concat", "input_points", box, axis=2)
    corners = net.node("Reshape", "input_boxes", [1, 1, -1, 2])
    return inputs, net.node("Pad", net.node("Concat", "input_points", corners, axis=2), one_more)


def two_discs():
    """A red disc around 300,200 and a green one around 120,100, on blue. Also the red one's mask."""
    y, x = np.mgrid[:300, :400]
    red, green = np.hypot(x - 300, y - 200) < 80, np.hypot(x - 120, y - 100) < 70
    photo = np.full((300, 400, 3), (40, 40, 200), np.uint8)
    photo[red], photo[green] = (200, 40, 40), (40, 200, 40)
    return photo, red
