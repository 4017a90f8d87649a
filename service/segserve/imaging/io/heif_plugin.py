"""Importing this teaches Pillow HEIC, as importing one of its own plugins teaches it a format."""

import pillow_heif

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
