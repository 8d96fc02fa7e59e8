"""A sweep in a run folder. Stop it with Ctrl-C and start it again: it goes on where it was."""

import jaxrl_course as rl

result = rl.run(
    "ppo",
    "CartPole-v1",
    seeds=16,
    sweep={"learning_rate": [1e-3, 5e-3, 2e-2], "gamma": [0.9, 0.995]},
    directory="runs/cartpole-sweep",
)
print(result)
print("best:", result.best())
rl.plotting.sweep_heatmap(result).savefig("runs/cartpole-sweep/heatmap.png")
