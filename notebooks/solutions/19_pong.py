def human_normalized(score, random, human):
    return (score - random) / (human - random)
