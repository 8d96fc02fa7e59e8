def action_values(payoffs, p, q):
    return payoffs[0] @ q, p @ payoffs[1]
