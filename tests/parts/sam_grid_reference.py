"""transformers' mask generation. It runs as a script, in a Python that has torchvision.

sam_grid_reference.py MODEL N PHOTO... writes a .npz beside each photo, with the masks, their scores
and the CPU seconds that they took.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import pipeline


def click_all_over(processor):
    """SAM 2 stretches a photo, but the pipeline scales its clicks as though it were padded.

    They then cover only a part of a photo that is not square. Meta's generator covers all of it.
    """
    generate = processor.generate_crop_boxes

    def stretched(image, *arguments):
        boxes, points, crops, labels = generate(image, *arguments)
        return boxes, points * max(image.size) / torch.tensor(image.size), crops, labels

    processor.generate_crop_boxes = stretched


def main(name, count, *photos):
    generate = pipeline("mask-generation", name, device="cpu", dtype=torch.float32)
    click_all_over(generate.image_processor)
    for photo in map(Path, photos):
        start = time.process_time()
        found = generate(Image.open(photo).convert("RGB"), points_per_crop=int(count))
        seconds = time.process_time() - start
        np.savez_compressed(
            photo.with_suffix(".npz"),
            masks=np.stack(found["masks"]),
            scores=found["scores"].numpy(),
            seconds=seconds,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
