"""How `segserve segment` works.

file_list           reads the inputs that --files-from lists
inputs              which images are read, which shard takes each, and where its result goes
segment_run         keeps, makes or refuses each image's result
ledger              records which files segserve wrote, and from what
annotation_files    makes one image's file for a labelling tool
annotation_folder   keeps the files that describe a whole folder of annotations up to date
joined_folder       does so for COCO and Label Studio, which import one file
label_folder        does so for Ultralytics, which reads a label file for each image
prompted_batch      gives each image its own prompts, for --prompts
prompt_file         what a file of prompts comes to, whatever its format
coco_prompts        reads a COCO file's boxes, and finds their photos
map_prompts         reads a GeoJSON layer, and places it on each raster

A run may have a million images, so whatever it keeps for each one is in a DiskMap or a DiskSet.
"""
