"""How `segserve segment` works.

inputs              which images are read, which shard takes each, and where its result goes
segment_run         keeps, makes or refuses each image's result
ledger              records which files segserve wrote, and from what
annotation_files    makes one image's file for a labelling tool
annotation_folders  keeps the files that describe a whole folder of annotations up to date
"""
