"""Deep Q-learning (Mnih et al., 2015), with its refinements as settings."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.neural import Exploring, linear_decay
from jaxrl_course.agents.off_policy.updates import OffPolicy, tau
from jaxrl_course.backends.kernels import pick
from jaxrl_course.backends.random import fan_out
from jaxrl_course.core.errors import InputError
from jaxrl_course.core.settings import COUNT, POSITIVE, UNIT, Rule, one_of, setting
from jaxrl_course.core.types import Key, Metrics, Tree
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.network import Network, Neural
from jaxrl_course.networks.policy import Policy, masked
from jaxrl_course.ops import distributional
from jaxrl_course.ops.exploration import EpsilonGreedy, HeldEpsilonGreedy
from jaxrl_course.ops.losses import polyak
from jaxrl_course.ops.returns import td_target
from jaxrl_course.rollout import replay
from jaxrl_course.rollout.replay import Batch, Replay


class ActionValues(Network):
    """The mean return of each action, from a network that gives one value or many atoms."""

    atoms: Neural
    support: Any = None  # set when the atoms are logits over these returns

    def mean(self, atoms: Float[Array, "*batch A atoms"]) -> Float[Array, "*batch A"]:
        if self.support is None:
            return atoms.mean(-1)
        return (jax.nn.softmax(atoms) * self.support).sum(-1)

    def __call__(self, obs: Tree, carry: Tree = ()) -> tuple[Array, Tree]:
        return self.mean(self.atoms(obs)[0]), carry


class DQN(OffPolicy, Exploring):
    """Deep Q-learning. Double, dueling, n-step, prioritised and distributional combine freely."""

    exploration_hold: int = setting(1, "Steps for which a random action is kept.", COUNT)
    target_period: int = setting(256, "Environment steps between target updates.", POSITIVE)
    tau: float = tau(1.0)
    double: bool = setting(True, "The online network picks the target's action.")
    dueling: bool = setting(False, "Split Q into a state value and advantages.")
    prioritized: bool = setting(False, "Replay large errors more often.")
    priority_exponent: float = setting(0.5, "0 is uniform; 1 is proportional to the error.", UNIT)
    priority_correction: float = setting(0.4, "First importance exponent; it rises to 1.", UNIT)
    distribution: str | None = setting(
        None, "Learn the return's distribution.", one_of("categorical", "quantile")
    )
    atoms: int = setting(32, "Size of that distribution.", Rule(lambda n: n > 1, "at least 2"))
    value_min: float = setting(-10.0, "Lowest categorical atom, in scaled reward.")
    value_max: float = setting(10.0, "Highest categorical atom, in scaled reward.")
    gamma: float = 0.98
    normalize_rewards: bool = True
    learning_rate: float = 2e-3

    def validate(self) -> None:
        super().validate()
        low, high = self.value_min, self.value_max
        if isinstance(low, float) and isinstance(high, float) and low >= high:
            raise InputError(f"value_min ({low}) must be below value_max ({high}).")
        if self.target_period >= 2**30:
            raise InputError(f"target_period must be below 2**30, got {self.target_period}.")

    def values(self, task: Task, params: Tree, normalizer: Tree) -> ActionValues:
        atoms = self.build(
            task,
            params,
            normalizer,
            outputs=task.action_space.n,
            gain=0.1,
            atoms=self.atoms if self.distribution else 1,
            dueling=self.dueling,
        )
        support = None
        if self.distribution == "categorical":
            support = jnp.linspace(self.value_min, self.value_max, self.atoms)
        return ActionValues(inputs=atoms.inputs, atoms=atoms, support=support)

    def policy(self, task: Task, state: State) -> Policy:
        return self.greedy(
            task, self.values(task, state.params, state.normalizer), self.epsilon_end
        )

    def explorer(self, task: Task, state: State, warming_up: Array, clock: Clock) -> Policy:
        epsilon = jnp.where(warming_up, 1.0, self.epsilon(clock))
        head = HeldEpsilonGreedy(epsilon=epsilon, held=state.extra["noise"])
        return self.policy(task, state).replace(head=head)

    def init(self, task: Task, key: Key) -> State:
        network_key, lane_key = jax.random.split(key)
        params = self.values(task, None, None).atoms.init(network_key)
        noise = jnp.zeros((self.num_envs, task.action_space.n + 1))
        extra = {"noise": noise, "since_target": jnp.zeros((), jnp.int32)}
        state = self.start(task, params, lane_key, target=params, extra=extra)
        return self.with_replay(task, state, self.prioritized)

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        noise_key, key = fan_out(key, (2,))
        noise = EpsilonGreedy().noise(noise_key, (self.num_envs,), task.action_space.n)
        noise = jnp.where(clock.iteration % self.exploration_hold == 0, noise, state.extra["noise"])
        elapsed = state.extra["since_target"] + self.num_envs
        extra = {"noise": noise, "since_target": elapsed % self.target_period}
        state, metrics = super().step(task, state._replace(extra=extra), key, clock)
        target = polyak(state.target, state.params, self.tau * (elapsed >= self.target_period))
        return state._replace(target=target), {**metrics, "epsilon": self.epsilon(clock)}

    def learn(
        self, task: Task, state: State, buffer: Replay, keys: Key, clock: Clock
    ) -> tuple[State, Metrics]:
        priorities = state.replay.priorities
        if priorities is None:
            index, weight = buffer.draw_uniform(keys[0], self.batch_size), 1.0
        else:
            correction = linear_decay(self.priority_correction, 1.0, 1.0, clock)
            index, weight = replay.draw_prioritized(
                priorities, keys[0], self.batch_size, correction
            )
        batch = self.read(state, buffer, index)
        following = self.next_atoms(task, state, batch)

        def loss(params: Tree) -> tuple[Array, Tree]:
            each, error, q = self.losses(
                self.values(task, params, state.normalizer), batch, following
            )
            total = (weight * each).mean()
            return total, (error, {"value_loss": total, "q_value": q.mean()})

        params, moments, (error, metrics) = self.descend(loss, state.params, state.optimizer, clock)
        if priorities is not None:
            priorities = replay.reprioritize(priorities, index, error, self.priority_exponent)
        storage = state.replay._replace(priorities=priorities)
        return state._replace(params=params, optimizer=moments, replay=storage), metrics

    def next_atoms(self, task: Task, state: State, batch: Batch) -> Float[Array, "N atoms"]:
        """What the target network expects from the best allowed action in the next state."""
        target = self.values(task, state.target, state.normalizer)
        atoms, _ = target.atoms(batch.next_obs)
        if self.double:
            q, _ = self.values(task, state.params, state.normalizer)(batch.next_obs)
        else:
            q = target.mean(atoms)
        return pick(atoms.mT, masked(q, batch.next_obs).argmax(-1)[:, None])

    def losses(
        self, network: ActionValues, batch: Batch, following: Float[Array, "N atoms"]
    ) -> tuple[Float[Array, "N"], Float[Array, "N"], Float[Array, "N"]]:
        """For each sample: its loss, the error that sets its priority, and its Q value."""
        atoms = pick(network.atoms(batch.obs)[0].mT, batch.action[:, None])
        reward, discount, q = batch.reward[:, None], batch.discount[:, None], network.mean(atoms)
        following = jnp.where(discount > 0, following, 0.0)
        if self.distribution == "categorical":
            shifted = td_target(reward, discount, network.support)
            loss = distributional.categorical_loss(atoms, shifted, following, network.support)
            return loss, loss, q
        target = td_target(reward, discount, following)
        if self.distribution == "quantile":
            loss = distributional.quantile_loss(atoms, target)
            return loss, loss, q
        return jnp.asarray(optax.huber_loss(q, target[:, 0])), target[:, 0] - q, q
