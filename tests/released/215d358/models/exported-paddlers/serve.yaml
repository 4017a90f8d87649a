labels: [sky, road, tree, wall, car]
