"""Trust region policy optimisation (Schulman et al., 2015)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.on_policy.actor_critic import (
    ActorCritic,
    entropy_coef,
    epochs,
    minibatches,
)
from jaxrl_course.core.settings import COUNT, POSITIVE, setting
from jaxrl_course.core.types import Key, Metrics, Transition, Tree
from jaxrl_course.envs.task import Task
from jaxrl_course.ops.returns import explained_variance, standardize
from jaxrl_course.rollout.minibatches import check_minibatches, scan_minibatches

Vector = Float[Array, "parameters"]


class TRPO(ActorCritic):
    """A natural-gradient step, shortened until it stays within a KL bound. Adam fits the critic."""

    target_kl: float = setting(0.01, "Largest mean KL of one policy step.", POSITIVE)
    damping: float = setting(0.1, "Added to the diagonal of the Fisher matrix.", POSITIVE)
    conjugate_gradient_steps: int = setting(10, "For the natural gradient.", COUNT)
    line_search_steps: int = setting(10, "Lengths tried before a step is given up.", COUNT)
    entropy_coef: float = entropy_coef(0.01)
    epochs: int = epochs(4)
    minibatches: int = minibatches(4)
    learning_rate: float = 3e-3

    def validate(self) -> None:
        check_minibatches(self.num_envs, self.rollout_length, self.minibatches, False)

    def init(self, task: Task, key: Key) -> State:
        state = super().init(task, key)
        return state._replace(optimizer=self.optimizer_state(state.params["critic"]))

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        rollout_key, shuffle_key = jax.random.split(key)
        policy = self.policy(task, state)
        state, steps, metrics = self.collect(task, state, policy, rollout_key, self.rollout_length)
        value, next_value, _ = self.critic(task, state.params, state).before_and_after(steps, ())
        value, next_value = value[..., 0], next_value[..., 0]
        advantage = self.advantages(steps, self.scaled(state, steps.reward), value, next_value)
        actor, improved = self.improve(task, state, steps, standardize(advantage))

        def fit(carry: Tree, sample: Tree) -> tuple[Tree, Array]:
            def loss(params: Tree) -> tuple[Array, Array]:
                value = self.critic(task, {"critic": params}, state)(sample[0])[0][..., 0]
                total = 0.5 * ((value - sample[1]) ** 2).mean()
                return total, total

            params, moments, total = self.descend(loss, carry[0], carry[1], clock)
            return (params, moments), total

        first, data = (state.params["critic"], state.optimizer), (steps.obs, value + advantage)
        (critic, moments), value_loss = scan_minibatches(
            fit, first, data, shuffle_key, self.epochs, self.minibatches, False
        )
        metrics["value_loss"] = value_loss.mean()
        metrics["explained_variance"] = explained_variance(value, value + advantage)
        state = state._replace(params={"actor": actor, "critic": critic}, optimizer=moments)
        return self.observe(state, steps), metrics | improved

    def improve(
        self, task: Task, state: State, steps: Transition, advantage: Float[Array, "T B"]
    ) -> tuple[Tree, Metrics]:
        old, unravel = ravel_pytree(state.params["actor"])
        head = self.actor(task, state.params, state).head

        def outputs(flat: Vector) -> Array:
            return self.actor(task, {"actor": unravel(flat)}, state).outputs(steps.obs)[0]

        def gain(output: Array) -> Array:
            log_ratio = head.log_prob(output, steps.action) - head.log_prob(
                steps.output, steps.action
            )
            return (
                jnp.exp(log_ratio) * advantage + self.entropy_coef * head.entropy(output)
            ).mean()

        def kl(output: Array) -> Array:
            return head.kl(steps.output, output).mean()

        _, curvature = jax.linearize(jax.grad(lambda flat: kl(outputs(flat))), old)
        before, gradient = jax.value_and_grad(lambda flat: gain(outputs(flat)))(old)
        direction = conjugate_gradient(
            lambda v: curvature(v) + self.damping * v, gradient, self.conjugate_gradient_steps
        )
        full = direction * jnp.sqrt(2 * self.target_kl / (direction @ gradient + 1e-12))

        def attempt(search: Tree) -> Tree:
            tried = search[0]
            candidate = old + 0.7**tried * full
            output = outputs(candidate)
            accepted = (gain(output) > before) & (kl(output) <= self.target_kl)
            return tried + 1, accepted, candidate, kl(output)

        _, accepted, candidate, moved = jax.lax.while_loop(
            lambda search: (search[0] < self.line_search_steps) & ~search[1],
            attempt,
            (0, jnp.array(False), old, jnp.zeros(())),
        )
        return unravel(jnp.where(accepted, candidate, old)), {
            "kl": jnp.where(accepted, moved, 0.0),
            "step_accepted": accepted,
            "entropy": head.entropy(steps.output).mean(),
        }


def conjugate_gradient(product: Callable[[Vector], Vector], b: Vector, steps: int) -> Vector:
    """Solve product(x) = b approximately, for a positive definite matrix."""
    return jax.scipy.sparse.linalg.cg(product, b, maxiter=steps, atol=1e-12)[0]
