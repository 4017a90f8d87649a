"""How `segserve eval` works.

semantic_set    scores a semantic model against a set's masks
instance_set    scores an instance model against a COCO file
scores          what both give: a report, and a row for each image
baseline        compares a model with an earlier one, for --baseline and --max-drop
"""
