Model: UNet
Transforms:
- Resize:
    interp: LINEAR
    keep_ratio: false
    target_size:
    - 128
    - 160
- Normalize:
    is_scale: true
    max_val:
    - 255.0
    - 255.0
    - 255.0
    mean:
    - 0.485
    - 0.456
    - 0.406
    min_val:
    - 0
    - 0
    - 0
    std:
    - 0.229
    - 0.224
    - 0.225
_Attributes:
  fixed_input_shape:
  - 1
  - 3
  - 128
  - 160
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
version: 2.1.0
