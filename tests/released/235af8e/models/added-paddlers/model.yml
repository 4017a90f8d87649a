Model: UNet
Transforms:
- ResizeByLong:
    interp: LINEAR
    long_size: 170
- Normalize:
    is_scale: true
    max_val:
    - 200
    - 255
    - 230
    mean:
    - 0.5
    - 0.5
    - 0.5
    min_val:
    - 10
    - 0
    - 20
    std:
    - 0.5
    - 0.5
    - 0.5
_Attributes:
  best_accuracy: -1.0
  best_model_epoch: -1
  fixed_input_shape:
  - -1
  - 3
  - -1
  - -1
  in_channels: null
  labels:
  - sky
  - road
  - tree
  - wall
  - car
  model_type: segmenter
  num_classes: 5
_init_params:
  num_classes: 5
  use_mixed_loss: false
completed_epochs: 0
status: Infer
version: 1.0-beta
