import jax


def preference_loss(chosen_reward, rejected_reward):
    return -jax.nn.log_sigmoid(chosen_reward - rejected_reward).mean()
