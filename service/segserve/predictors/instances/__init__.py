"""Instance segmentation. Each family is one file, and one row in families.py."""
