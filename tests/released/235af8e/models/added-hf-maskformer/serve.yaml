# This stand-in's queries claim almost no pixel, as an instance checkpoint's do.
task: semantic
