"""Twin delayed DDPG (Fujimoto et al., 2018). DDPG is the case without its three changes."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.off_policy.critics import init_critics, q_values
from jaxrl_course.agents.off_policy.updates import OffPolicy, tau
from jaxrl_course.backends import random
from jaxrl_course.core.settings import COUNT, NON_NEGATIVE, setting
from jaxrl_course.core.types import Key, Metrics, Tree
from jaxrl_course.envs.spaces import Box
from jaxrl_course.envs.task import Task
from jaxrl_course.networks.policy import Policy
from jaxrl_course.ops import exploration
from jaxrl_course.ops.losses import polyak
from jaxrl_course.ops.returns import td_target
from jaxrl_course.rollout.replay import Batch


class TD3(OffPolicy):
    """A deterministic actor for continuous actions. Noise is in half-widths of the bounds."""

    tau: float = tau(0.02)
    exploration_noise: float = setting(0.2, "Standard deviation when acting.", NON_NEGATIVE)
    target_noise: float = setting(0.2, "Standard deviation of the target's action.", NON_NEGATIVE)
    target_noise_clip: float = setting(0.5, "Largest size of that noise.", NON_NEGATIVE)
    policy_delay: int = setting(2, "Critic updates for each actor update.", COUNT)
    critics: int = setting(2, "The target takes the smallest of this many.", COUNT)
    updates_per_step: float = 4
    learning_rate: float = 2e-3

    action_spaces: ClassVar[tuple[type, ...]] = (Box,)

    def actor(self, task: Task, params: Tree, normalizer: Tree) -> Policy:
        network = self.build(task, params, normalizer, outputs=task.action_space.size, gain=0.01)
        head = exploration.NoisyDeterministic(std=self.exploration_noise)
        return Policy(network=network, head=head, action_space=task.action_space)

    def policy(self, task: Task, state: State) -> Policy:
        return self.actor(task, state.params["actor"], state.normalizer)

    def init(self, task: Task, key: Key) -> State:
        actor_key, critic_key, lane_key = jax.random.split(key, 3)
        params = {
            "actor": self.build(task, outputs=task.action_space.size, gain=0.01).init(actor_key),
            "critics": init_critics(self, task, critic_key, self.critics),
        }
        moments = {name: self.optimizer_state(part) for name, part in params.items()}
        waiting = jnp.zeros((), jnp.int32)  # critic updates since the actor's last
        state = self.start(task, params, lane_key, optimizer=moments, target=params, extra=waiting)
        return self.with_replay(task, state)

    def update(
        self, task: Task, state: State, batch: Batch, key: Key, clock: Clock
    ) -> tuple[State, Metrics]:
        def act(params: Tree, obs: Tree) -> Array:
            actor = self.actor(task, params, state.normalizer)
            return actor.head.mode(actor.outputs(obs)[0])

        def q(critics: list[Tree], obs: Tree, action: Array) -> Array:
            return q_values(self, task, critics, state.normalizer, obs, action)

        noise = self.target_noise * random.normal(key, batch.action.shape)
        noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        next_action = jnp.clip(act(state.target["actor"], batch.next_obs) + noise, -1.0, 1.0)
        next_value = q(state.target["critics"], batch.next_obs, next_action).min(0)
        target = td_target(batch.reward, batch.discount, next_value)

        def critic_loss(critics: list[Tree]) -> tuple[Array, Metrics]:
            values = q(critics, batch.obs, batch.action)
            total = 0.5 * ((values - target) ** 2).mean()
            return total, {"value_loss": total, "q_value": values.mean()}

        critics, critic_moments, metrics = self.descend(
            critic_loss, state.params["critics"], state.optimizer["critics"], clock
        )

        def move_actor(actor: Tree, moments: Tree, target: Tree) -> Tree:
            def loss(params: Tree) -> tuple[Array, None]:
                return -q(critics[:1], batch.obs, act(params, batch.obs)).mean(), None

            actor, moments, _ = self.descend(loss, actor, moments, clock)
            return actor, moments, polyak(target, {"actor": actor, "critics": critics}, self.tau)

        waiting = (state.extra + 1) % self.policy_delay
        current = (state.params["actor"], state.optimizer["actor"], state.target)
        actor, actor_moments, targets = jax.lax.cond(
            waiting == 0, move_actor, lambda *x: x, *current
        )
        return state._replace(
            params={"actor": actor, "critics": critics},
            optimizer={"actor": actor_moments, "critics": critic_moments},
            target=targets,
            extra=waiting,
        ), metrics
