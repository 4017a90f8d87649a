task: panoptic
