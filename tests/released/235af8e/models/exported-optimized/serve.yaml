labels: [a, b, c, d, e]
channel_order: bgr
