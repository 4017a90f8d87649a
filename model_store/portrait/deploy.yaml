Deploy:
  model: model.onnx
  transforms:
  - type: Resize
    target_size: [256, 256]
  - type: Normalize
    mean: [0, 0, 0]
    std: [1, 1, 1]
