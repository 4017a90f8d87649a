Deploy:
  model: model.onnx
  input_shape: [-1, 3, -1, -1]
  output_op: none
  output_dtype: float32
  transforms:
  - type: Resize
    interp: LINEAR
    on_bytes: true
    target_size: [400, 125]
    keep_ratio: true
    round_half_up: true
  - type: Normalize
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.22399999999999998, 0.225]
Segserve:
  postprocess: {threshold: 0.3}
  scores: logits
