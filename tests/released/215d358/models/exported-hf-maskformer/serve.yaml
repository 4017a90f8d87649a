labels: [sky, road, tree, wall, car]
scores: weights
