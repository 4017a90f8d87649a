"""How `segserve segment` works.

inputs              which images are read, which shard takes each, and where its result goes
segment_run         keeps, makes or refuses each image's result
ledger              records which files segserve wrote, and from what
annotation_files    makes one image's file for a labelling tool
annotation_folder   keeps the files that describe a whole folder of annotations up to date
joined_folder       does so for COCO and Label Studio, which import one file
label_folder        does so for Ultralytics, which reads a label file for each image
"""
