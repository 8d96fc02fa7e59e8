"""Bandit methods: one pull an iteration, and one estimate for each arm."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.single_lane import SingleLane
from jaxrl_course.backends import random
from jaxrl_course.core.settings import FRACTION, NON_NEGATIVE, POSITIVE, UNIT, setting
from jaxrl_course.core.types import Key, Metrics, Transition, Tree
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.inputs import Inputs
from jaxrl_course.networks.network import Network
from jaxrl_course.networks.policy import Policy
from jaxrl_course.ops import distributions, exploration

PerArm = Float[Array, "arms"]


class Constant(Network):
    """The same scores, whatever is observed."""

    scores: PerArm

    def __call__(self, obs: Tree, carry: Tree = ()) -> tuple[Array, Tree]:
        shape = (*self.inputs.batch_shape(obs), *self.scores.shape)
        return jnp.broadcast_to(self.scores, shape), carry


class BanditAgent(SingleLane):
    """`state.params` holds each arm's estimate, and `state.extra` its number of pulls."""

    def init(self, task: Task, key: Key) -> State:
        zeros = jnp.zeros(task.action_space.n)
        return self.start(task, State(zeros + self.first_estimate, extra=zeros), key)

    @property
    def first_estimate(self) -> Any:
        return 0.0

    @property
    def head(self) -> distributions.Head:
        return exploration.EpsilonGreedy()

    def policy(self, task: Task, state: State) -> Policy:
        network = Constant(inputs=Inputs.of(task.observation_space), scores=state.params)
        return Policy(network=network, head=self.head, action_space=task.action_space)

    def scores(self, task: Task, state: State, key: Key, clock: Clock) -> PerArm:
        """What the head chooses by while learning."""
        return state.params

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        score_key, pull_key = random.fan_out(key, (2,))
        explorer = self.policy(
            task, state._replace(params=self.scores(task, state, score_key, clock))
        )
        state, pull, metrics = self.collect(task, state, explorer, pull_key)
        pulled = jnp.arange(len(state.params)) == pull.action
        return self.learn(state._replace(extra=state.extra + pulled), pull, pulled), metrics

    def learn(self, state: State, pull: Transition, pulled: Array) -> State:
        step = self.step_size(state.extra) * (pull.reward - state.params)
        return state._replace(params=state.params + jnp.where(pulled, step, 0.0))

    def step_size(self, pulls: Array) -> Any:
        return 1 / jnp.maximum(pulls, 1)


class EpsilonGreedy(BanditAgent):
    """The best arm so far, or with probability epsilon any arm."""

    epsilon: float = setting(0.1, "Share of random actions.", UNIT)
    learning_rate: float | None = setting(None, "A constant step; None averages.", FRACTION)
    initial_value: float = setting(0.0, "First estimate; a high one explores.")

    @property
    def first_estimate(self) -> Any:
        return self.initial_value

    @property
    def head(self) -> distributions.Head:
        return exploration.EpsilonGreedy(epsilon=self.epsilon)

    def step_size(self, pulls: Array) -> Any:
        return super().step_size(pulls) if self.learning_rate is None else self.learning_rate


class UCB(BanditAgent):
    """The arm with the highest upper confidence bound, after each has been tried once."""

    confidence: float = setting(2.0, "Weight of the bound's width.", NON_NEGATIVE)

    def scores(self, task: Task, state: State, key: Key, clock: Clock) -> PerArm:
        width = jnp.sqrt(jnp.log(clock.iteration + 1.0) / jnp.maximum(state.extra, 1))
        return jnp.where(state.extra == 0, 1e29, state.params + self.confidence * width)


class GradientBandit(BanditAgent):
    """A softmax over preferences, moved by the policy gradient."""

    learning_rate: float = setting(0.1, "Step size of the preferences.", POSITIVE)
    baseline: bool = setting(True, "Subtract the mean reward so far.")

    @property
    def head(self) -> distributions.Head:
        return distributions.Categorical()

    def init(self, task: Task, key: Key) -> State:
        return super().init(task, key)._replace(target=jnp.zeros(()))

    def learn(self, state: State, pull: Transition, pulled: Array) -> State:
        mean = state.target + (pull.reward - state.target) / state.extra.sum()
        advantage = pull.reward - mean if self.baseline else pull.reward
        step = self.learning_rate * advantage * (pulled - jax.nn.softmax(pull.output))
        return state._replace(params=state.params + step, target=mean)


class Thompson(BanditAgent):
    """The best arm in one draw from the posterior: Beta for Bernoulli arms, otherwise normal."""

    prior_std: float = setting(1.0, "Of a Gaussian arm's mean, about 0.", POSITIVE)
    noise_std: float = setting(1.0, "Of a Gaussian arm's rewards.", POSITIVE)

    def scores(self, task: Task, state: State, key: Key, clock: Clock) -> PerArm:
        pulls, total = state.extra, state.extra * state.params
        if task.settings().get("distribution") == "bernoulli":
            return jax.random.beta(key, 1 + total, 1 + jnp.maximum(pulls - total, 0))
        variance = 1 / (self.prior_std**-2 + pulls * self.noise_std**-2)
        mean = variance * total * self.noise_std**-2
        return mean + jnp.sqrt(variance) * random.normal(key, pulls.shape)
