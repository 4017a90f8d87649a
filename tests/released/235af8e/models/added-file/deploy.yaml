Deploy:
  model: model.onnx
  transforms:
  - type: Normalize
    mean: [0.5]
    std: [0.5]
