Deploy:
  model: model.onnx
  transforms:
  - type: Resize
    target_size: [96, 64]
  - type: Normalize
    mean: [0.4, 0.5, 0.6]
    std: [0.25]
