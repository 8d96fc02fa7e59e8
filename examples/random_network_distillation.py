"""Random network distillation (Burda et al., 2019): a bonus for observations that are new.

A predictor learns to copy a fixed random network. Its error stays large where it has seldom been.
"""

import jax

import jaxrl_course as rl


class RND(rl.PPO):
    def features(self, task, state, params, obs):
        return self.build(task, params, state.normalizer, outputs=16)(obs)[0]

    def error(self, task, state, predictor, obs):
        wanted = self.features(task, state, state.bonus["target"], obs)
        return ((self.features(task, state, predictor, obs) - wanted) ** 2).mean(-1)

    def init_bonus(self, task, key):
        target, predictor = map(self.build(task, outputs=16).init, jax.random.split(key))
        return {"target": target, "predictor": predictor, "adam": self.optimizer_state(predictor)}

    def bonus_for(self, task, state, steps):
        error = self.error(task, state, state.bonus["predictor"], steps.next_obs)
        return error / error.mean() - 1  # Errors shrink as it learns, so compare them.

    def update_bonus(self, task, state, steps, clock):
        def loss(predictor):
            error = self.error(task, state, predictor, steps.next_obs).mean()
            return error, {"error": error}

        predictor, adam = state.bonus["predictor"], state.bonus["adam"]
        for _ in range(8):
            predictor, adam, metrics = self.descend(loss, predictor, adam, clock)
        return state.bonus | {"predictor": predictor, "adam": adam}, metrics


def main():
    """Only the end of a winding corridor pays, and random actions never get there."""
    layout = "S......./#######./......../.#######/.......G"
    maze = rl.GridWorld(layout, step_reward=0.0, max_steps_in_episode=50)
    return rl.run(RND(), maze, 300_000, seeds=8, sweep={"bonus_coef": [0.0, 0.3]})


if __name__ == "__main__":
    print(main())
