Deploy:
  model: model.onnx
  transforms:
  - {type: Normalize}
