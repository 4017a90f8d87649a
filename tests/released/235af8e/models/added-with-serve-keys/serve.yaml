bands:
- 3
- 2
- 1
range:
- 10
- 240
stride:
- 64
- 48
tile:
- 96
- 64
