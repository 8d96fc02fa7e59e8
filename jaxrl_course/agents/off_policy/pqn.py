"""Parallelised Q-networks (Gallici et al., 2024): Q(lambda) with no replay or target network."""

from typing import ClassVar

import flax.linen as nn
import jax
from jaxtyping import Array

from jaxrl_course.agents.agent import Clock, State, linear_decay
from jaxrl_course.agents.checks import check_recurrent
from jaxrl_course.agents.online import OnlineAgent
from jaxrl_course.backends.kernels import pick
from jaxrl_course.core.settings import COUNT, FRACTION, POSITIVE, UNIT, setting
from jaxrl_course.core.trees import take
from jaxrl_course.core.types import Key, Metrics, Tree
from jaxrl_course.envs.spaces import Discrete
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.modules import Torso
from jaxrl_course.networks.network import Neural, masked
from jaxrl_course.ops.exploration import EpsilonGreedy
from jaxrl_course.ops.returns import lambda_returns
from jaxrl_course.policies.policy import Policy
from jaxrl_course.rollout.minibatches import check_minibatches, scan_minibatches


class PQN(OnlineAgent):
    """Parallelised Q-networks: Q-learning in many environments, with no replay or target network.

    Layer normalisation keeps it stable. It takes discrete actions.

    References:
        Gallici et al. (2024), Simplifying Deep Temporal Difference Learning.
    """

    epsilon_start: float = setting(1.0, "Exploration rate at first.", UNIT)
    epsilon_end: float = setting(0.05, "Exploration rate at last.", UNIT)
    exploration_fraction: float = setting(0.3, "Share of the run over which it falls.", FRACTION)
    rollout_length: int = setting(32, "Steps in each environment for one iteration.", POSITIVE)
    epochs: int = setting(4, "Passes over each rollout.", COUNT)
    minibatches: int = setting(8, "Gradient steps in each pass.", POSITIVE)
    trace_lambda: float = setting(
        0.8, "0 bootstraps after one step; 1 sums the whole rollout.", UNIT
    )
    recurrent: bool = setting(False, "Give the network a GRU.")
    num_envs: int = 32
    activation: str = "relu"
    layer_norm: bool = True
    normalize_rewards: bool = True
    max_grad_norm: float | None = 10.0
    stagger_episodes: bool = True

    _adds_bonus: ClassVar[bool] = True
    action_spaces: ClassVar[tuple[type, ...]] = (Discrete,)
    supports_memory: ClassVar[bool] = True
    _steady: ClassVar[bool] = True

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        rollout_key, shuffle_key = jax.random.split(key)
        epsilon = linear_decay(
            self.epsilon_start, self.epsilon_end, self.exploration_fraction, clock
        )
        policy = self.policy(task, state).replace(head=EpsilonGreedy(epsilon=epsilon))
        state, steps, metrics = self._rollout(
            task, state, policy, rollout_key, self.rollout_length, clock
        )
        next_q = policy.network.before_and_after(steps, take(steps.carry, 0), steps.output)[1]
        next_value = masked(next_q, steps.next_obs).max(-1)
        reward, discount = self._rewards(task, state, steps), steps.discount(self.gamma)
        target = lambda_returns(reward, discount, steps.done, next_value, self.trace_lambda)

        def update(carry: Tree, sample: Tree) -> tuple[Tree, Metrics]:
            obs, action, done, memory, target = sample

            def loss(params: Tree) -> tuple[Array, Metrics]:
                network = self.values(task, params, state.normalizer)
                q = pick(network.unroll(obs, take(memory, 0), done)[0], action)
                total = 0.5 * ((q - target) ** 2).mean()
                return total, {"value_loss": total, "q_value": q.mean()}

            params, moments, metrics = self.descend(loss, carry[0], carry[1], clock)
            return (params, moments), metrics

        first = state.params, state.optimizer
        data = steps.obs, steps.action, steps.done, steps.carry, target
        (params, moments), learned = scan_minibatches(
            update, first, data, shuffle_key, self.epochs, self.minibatches, self.has_memory
        )
        metrics |= {name: x.mean() for name, x in learned.items()} | {"epsilon": epsilon}
        return self.observe(state._replace(params=params, optimizer=moments), steps), metrics

    def validate(self) -> None:
        check_recurrent(self)
        check_minibatches(self.num_envs, self.rollout_length, self.minibatches, self.has_memory)

    def steps_per_iteration(self, task: Task) -> int:
        return self.num_envs * self.rollout_length

    def torso(self) -> nn.Module:
        return Torso(self.hidden, self.activation, self._normalizes_layers, self.recurrent)

    def values(self, task: Task, params: Tree, normalizer: Tree) -> Neural:
        return self.build(task, params, normalizer, outputs=task.action_space.n, gain=0.1)

    def policy(self, task: Task, state: State) -> Policy:
        return self.greedy(
            task, self.values(task, state.params, state.normalizer), self.epsilon_end
        )

    def init(self, task: Task, key: Key) -> State:
        network_key, env_key = jax.random.split(key)
        return self.start(task, self.values(task, None, None).init(network_key), env_key)
