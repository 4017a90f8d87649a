Deploy:
  model: model.onnx
  input_shape: [-1, -1, -1, 3]
  output_op: none
  output_dtype: float32
  transforms:
  - type: Resize
    target_size: [128, 96]
    keep_ratio: true
  - type: Padding
    target_size: [128, 128]
    im_padding_value: [7569.037500000001, 7399.079999999999, 7418.842500000001]
