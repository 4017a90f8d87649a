{scores: probabilities}
