Deploy:
  model: model.onnx
  transforms:
  - {type: ResizeShortestEdge, interp: PILLOW_BILINEAR, shortest_edge: 520}
  - type: Normalize
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
