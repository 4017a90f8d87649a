"""Label Studio's ML back end: pre-labels, and masks for clicks and boxes."""
