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
Segserve:
  notes: ['PaddleRS swaps the red and blue of a three-band TIFF; if the model was
      trained on such files, set channel_order: bgr in serve.yaml', 'PaddleRS equalises
      the histogram of a raster of over 8 bits, and segserve does not; convert such
      rasters to 8 bits as in training']
