Deploy:
  model: model.onnx
  input_shape: [1, 3, 128, 128]
  output_op: softmax
  output_dtype: float32
  transforms:
  - type: Resize
    target_size: [128, 96]
    keep_ratio: true
  - type: Normalize
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
  - type: Padding
    target_size: [128, 128]
