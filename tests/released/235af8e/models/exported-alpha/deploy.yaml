Deploy:
  model: model.onnx
  input_shape: [-1, 3, -1, -1]
  output_op: none
  output_dtype: float32
  transforms:
  - {type: Normalize}
Segserve: {scores: probabilities}
