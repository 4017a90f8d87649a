Deploy:
  model: model.onnx
  input_shape: [-1, 3, -1, -1]
  output_op: argmax
  output_dtype: int32
  transforms:
  - {type: ResizeByLong, interp: LINEAR, on_bytes: true, long_size: 170}
  - type: Normalize
    mean: [0.4117647058823529, 0.5, 0.49019607843137253]
    std: [0.37254901960784315, 0.5, 0.4117647058823529]
  - {type: DecodeRaster, equalize: true, reverse_tiff_bands: true}
Segserve:
  labels: [sky, road, tree, wall, car]
