"""Twin delayed DDPG (Fujimoto et al., 2018). DDPG is the case without its three changes."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.critics import critics_of
from jaxrl_course.agents.off_policy.actor_critic import OffPolicyActorCritic
from jaxrl_course.agents.update_schedule import UpdateSchedule
from jaxrl_course.backends import random
from jaxrl_course.backends.loops import branch
from jaxrl_course.backends.random import fan_out
from jaxrl_course.core.settings import COUNT, NON_NEGATIVE, setting
from jaxrl_course.core.types import Key, Metrics, Tree
from jaxrl_course.envs.spaces import Box
from jaxrl_course.envs.task import Task
from jaxrl_course.ops.exploration import NoisyDeterministic
from jaxrl_course.policies.policy import Policy
from jaxrl_course.rollout.replay import Replay


class TD3(OffPolicyActorCritic):
    """Twin delayed DDPG: a deterministic actor and twin critics, for continuous actions.

    Noise is in half-widths of the action bounds. The preset `ddpg` has one critic, no delay and no
    target noise.

    References:
        Fujimoto et al. (2018), Addressing Function Approximation Error in Actor-Critic Methods.
        Lillicrap et al. (2016), Continuous Control with Deep Reinforcement Learning.
    """

    tau: float = 0.02
    exploration_noise: float = setting(0.2, "Standard deviation when acting.", NON_NEGATIVE)
    target_noise: float = setting(0.2, "Standard deviation of the target's action.", NON_NEGATIVE)
    target_noise_clip: float = setting(0.5, "Largest size of that noise.", NON_NEGATIVE)
    policy_delay: int = setting(2, "Critic updates for each actor update.", COUNT)

    action_spaces: ClassVar[tuple[type, ...]] = (Box,)

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        collect_key, learn_key = fan_out(key, (2,))
        behaviour = self._behaviour(task, state, clock)
        state, steps, metrics = self._rollout(task, state, behaviour, collect_key, 1, clock)
        state = self.observe(state, steps)
        state, learned = self._store_and_learn(task, state, steps, learn_key, clock)
        return state, metrics | learned

    def learn(
        self, task: Task, state: State, buffer: Replay, keys: Key, clock: Clock, delayed: Any = True
    ) -> tuple[State, Metrics]:
        """Draw a batch and fit the critics. If the `delayed` part is due, move the rest too."""
        batch = self._draw(task, state, buffer, keys[0])

        def act(params: Tree, obs: Tree) -> Array:
            actor = self.actor(task, params, state.normalizer)
            return actor.head.mode(actor.outputs(obs)[0])

        def q(critics: list[Tree], obs: Tree, action: Array) -> Array:
            return critics_of(self, task, critics, state.normalizer).of_action(obs, action)

        noise = self.target_noise * random.normal(keys[1], batch.action.shape)
        noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        next_action = jnp.clip(act(state.target["actor"], batch.next_obs) + noise, -1.0, 1.0)
        next_value = q(state.target["critics"], batch.next_obs, next_action).min(0)
        target = batch.bootstrap(next_value)

        def critic_loss(critics: list[Tree]) -> tuple[Array, Metrics]:
            values = q(critics, batch.obs, batch.action)
            total = 0.5 * (batch.weight * (values - target) ** 2).mean()
            return total, {"value_loss": total, "q_value": values.mean()}

        critics, critic_moments, metrics = self.descend(
            critic_loss, state.params["critics"], state.optimizer["critics"], clock
        )

        def move_actor(actor: Tree, moments: Tree, target: Tree) -> Tree:
            def loss(params: Tree) -> tuple[Array, None]:
                return -q(critics[:1], batch.obs, act(params, batch.obs)).mean(), None

            actor, moments, _ = self.descend(loss, actor, moments, clock)
            online = {"actor": actor, "critics": critics}
            return actor, moments, optax.incremental_update(online, target, self.tau)

        current = (state.params["actor"], state.optimizer["actor"], state.target)
        actor, actor_moments, targets = branch(
            delayed, lambda: move_actor(*current), lambda: current
        )
        return state._replace(
            params={"actor": actor, "critics": critics},
            optimizer={"actor": actor_moments, "critics": critic_moments},
            target=targets,
        ), metrics

    def actor(self, task: Task, params: Tree, normalizer: Tree) -> Any:
        network = self.build(task, params, normalizer, outputs=task.action_space.size, gain=0.01)
        head = NoisyDeterministic(std=self.exploration_noise)
        return Policy(
            network=network.without(self.privileged), head=head, action_space=task.action_space
        )

    def policy(self, task: Task, state: State) -> Policy:
        return self.actor(task, state.params["actor"], state.normalizer)

    def init(self, task: Task, key: Key) -> State:
        actor_key, critic_key, env_key = jax.random.split(key, 3)
        params = {
            "actor": self.actor(task, None, None).network.init(actor_key),
            "critics": critics_of(self, task, None, None).init(critic_key, self.critics),
        }
        moments = {name: self.optimizer_state(part) for name, part in params.items()}
        state = self.start(task, params, env_key, optimizer=moments, target=params)
        return self._with_replay(task, state)

    def _update_schedule(self) -> UpdateSchedule:
        return dataclasses.replace(super()._update_schedule(), delay=self.policy_delay)
