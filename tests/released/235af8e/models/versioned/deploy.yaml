Deploy:
  model: model.pdmodel
  params: model.pdiparams
  transforms:
  - keep_ratio: true
    target_size:
    - 128
    - 96
    type: Resize
  - mean:
    - 0.485
    - 0.456
    - 0.406
    std:
    - 0.229
    - 0.224
    - 0.225
    type: Normalize
  - target_size:
    - 128
    - 128
    type: Padding
