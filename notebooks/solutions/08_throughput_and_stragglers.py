import numpy as np


def start_times(durations, workers):
    free, starts = np.zeros(workers), []
    for duration in np.asarray(durations):
        worker = free.argmin()
        starts.append(free[worker])
        free[worker] += duration
    return np.array(starts)
