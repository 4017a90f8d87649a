"""Segmentation from points and boxes, with an encoder and a decoder, as in SAM."""
