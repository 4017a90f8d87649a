labels: [v, w, x, y, z]
channel_order: bgr
