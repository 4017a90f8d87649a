labels: [v, w, x, y, z]
