Model: UNet
Transforms:
- ResizeByShort:
    interp: CUBIC
    max_size: 196
    short_size: 130
- Padding:
    im_padding_value: !!python/tuple
    - 127.5
    - 127.5
    - 127.5
    label_padding_value: 255
    offsets: null
    pad_mode: 0
    size_divisor: 32
    target_size: null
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
  - -1
  - 3
  - -1
  - -1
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
