Model: UNet
Transforms:
- ResizeByLong:
    long_size: 170
- Padding:
    im_padding_value:
    - 127.5
    - 127.5
    - 127.5
    label_padding_value: 255
    target_size:
    - 192
    - 176
- Normalize:
    max_val:
    - 255.0
    - 255.0
    - 255.0
    mean:
    - 0.5
    - 0.5
    - 0.5
    min_val:
    - 0
    - 0
    - 0
    std:
    - 0.5
    - 0.5
    - 0.5
TransformsMode: BGR
_Attributes:
  fixed_input_shape: null
  labels:
  - sky
  - road
  - tree
  - wall
  - car
  model_type: segmenter
  num_classes: 5
_init_params:
  class_weight: null
  ignore_index: 255
  input_channel: 3
  num_classes: 5
  upsample_mode: bilinear
  use_bce_loss: false
  use_dice_loss: false
completed_epochs: 0
status: Infer
version: 1.3.11
