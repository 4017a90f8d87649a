Deploy:
  model: model.onnx
  transforms:
  - type: Resize
    interp: PILLOW_LANCZOS
    target_size: [320, 320]
  - {type: DivideByMax}
  - type: Normalize
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
Segserve:
  postprocess: {min_max: true}
