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
        return self.error(task, state, state.bonus["predictor"], steps.next_obs)

    def update_bonus(self, task, state, steps, clock):
        def loss(predictor):
            error = self.error(task, state, predictor, steps.next_obs).mean()
            return error, {"error": error}

        old = state.bonus
        predictor, adam, metrics = self.descend(loss, old["predictor"], old["adam"], clock)
        return old | {"predictor": predictor, "adam": adam}, metrics


if __name__ == "__main__":
    # MountainCar pays -1 a step until the flag, which random actions all but never reach.
    result = rl.run(RND(), "MountainCar-v0", 400_000, seeds=8, sweep={"bonus_coef": [0.0, 1.0]})
    print(result)
    print(result.diagnose()[["runs", "problem"]])
