def soft_target(reward, discount, next_q, next_entropy, temperature):
    return reward + discount * (next_q + temperature * next_entropy)


def actor_loss(q, entropy, temperature):
    return -(q + temperature * entropy).mean()
