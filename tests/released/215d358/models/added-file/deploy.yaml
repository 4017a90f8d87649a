Deploy:
  model: model.onnx
  transforms:
  - {type: Normalize}
Segserve:
  notes: ['the preprocessing is a guess (mean and std 0.5, PaddleSeg''s default),
      so masks may be wrong; add the model again with --preset (imagenet, torchvision,
      u2net, isnet, birefnet, modnet), or --mean and --std']
