def group_advantages(rewards):
    centred = rewards - rewards.mean(-1, keepdims=True)
    return centred / (rewards.std(-1, ddof=1, keepdims=True) + 1e-4)
