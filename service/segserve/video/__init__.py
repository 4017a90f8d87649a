"""Video files. Only `color`, `reading`, `sound` and `writing` import PyAV, which is an extra."""
