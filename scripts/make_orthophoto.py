"""Write two made-up orthophotos, and a toy model for each, into a folder: the examples of docs/rasters.md."""

import runpy
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import rasterio
from onnx import TensorProto, helper, numpy_helper

TESTS = Path(__file__).parents[1] / "tests"
COLORS = {"land": (105, 135, 80), "water": (45, 85, 120), "roof": (185, 95, 70)}
WIDTH, HEIGHT, METRES = 2400, 1500, 0.25


def scene() -> np.ndarray:
    rng = np.random.default_rng(4)

    def relief(cells: int) -> np.ndarray:
        coarse = rng.normal(size=(cells, cells * WIDTH // HEIGHT))
        return cv2.resize(coarse, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)

    height = relief(4) + 0.15 * relief(20)
    ids = (height < -0.6).astype(np.uint8)
    for x, y in ((x, y) for x in range(150, WIDTH, 170) for y in range(120, HEIGHT, 150)):
        if height[y, x] > 0.3:
            corners = cv2.boxPoints(((x, y), rng.uniform(50, 100, 2), rng.uniform(0, 40)))
            cv2.fillPoly(ids, [corners.astype(np.int32)], 2)
    shade = 7 * relief(60)[..., None] + rng.normal(0, 9, (HEIGHT, WIDTH, 3))
    pixels = np.clip(np.array(list(COLORS.values()))[ids] + shade, 1, 255).astype(np.uint8)
    rows, columns = np.indices(ids.shape)
    pixels[(rows + columns < 500) | (rows + columns > WIDTH + HEIGHT - 500)] = 0
    return pixels


def nearest_color() -> onnx.ModelProto:
    centres = np.array(list(COLORS.values()), np.float32) / 255
    weights = {"w": 200 * centres[..., None, None], "b": -100 * (centres**2).sum(axis=1)}
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, 3, "h", "w"]) for n in "xy")
    constants = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(
        [helper.make_node("Conv", [*"xwb"], ["y"])], "toy", [x], [y], constants
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])


folder = Path(sys.argv[1])
model = folder / "landcover"
model.mkdir(parents=True, exist_ok=True)
onnx.save(nearest_color(), model / "model.onnx")
(model / "deploy.yaml").write_text(
    "Deploy: {transforms: [{type: Normalize, mean: [0], std: [1]}]}\n"
)
(model / "serve.yaml").write_text(
    f"labels: [{', '.join(COLORS)}]\nresolution: {METRES}\ntile: 512\n"
)
grid = {
    "crs": "EPSG:32633",
    "transform": rasterio.Affine(METRES, 0, 500_000, 0, -METRES, 5_200_000),
}
with rasterio.open(
    folder / "ortho.tif", "w", "GTiff", WIDTH, HEIGHT, 3, dtype="uint8", nodata=0, **grid
) as file:
    file.write(scene().transpose(2, 0, 1))

shapes = folder / "shapes"
shapes.mkdir(exist_ok=True)
shutil.copy(TESTS / "fixtures/yolo-seg/model.onnx", shapes)
yard, _, _ = runpy.run_path(str(TESTS / "parts/scenes.py"))["scene"](WIDTH, HEIGHT, 300)
with rasterio.open(
    folder / "yard.tif", "w", "GTiff", WIDTH, HEIGHT, 3, dtype="uint8", **grid
) as file:
    file.write(yard.transpose(2, 0, 1))
