Deploy:
  model: model.onnx
  transforms:
  - {type: ResizeAround, interp: AREA}
  - {type: Normalize}
Segserve: {scores: probabilities}
