Deploy:
  model: model.onnx
  input_shape: [-1, 3, -1, -1]
  output_op: none
  output_dtype: float32
  transforms:
  - {type: ResizeShortestEdge, interp: PILLOW_BILINEAR, shortest_edge: 120, longest_edge: 400,
    size_divisor: 32}
  - type: Normalize
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
Segserve:
  postprocess: {single_resize: true}
  labels: [sky, road, tree, wall, car]
  scores: weights
