Deploy:
  model: model.onnx
  transforms:
  - {type: Resize, on_bytes: true, target_size: -1}
  - type: Normalize
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
