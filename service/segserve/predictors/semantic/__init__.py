"""Semantic segmentation and matting: a score for each class at each pixel."""
