import numpy as np


def interquartile_mean(scores):
    cut = len(scores) // 4
    return np.sort(scores)[cut : len(scores) - cut].mean()
