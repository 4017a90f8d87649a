channel_order: bgr
labels:
- a
- b
- c
- d
- e
version: 1
