"""Trust region policy optimisation (Schulman et al., 2015)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxrl_course.agents.agent import Clock, State
from jaxrl_course.agents.on_policy.actor_critic import RolloutAgent
from jaxrl_course.backends.loops import bounded_while
from jaxrl_course.core.settings import COUNT, POSITIVE, setting
from jaxrl_course.core.types import Key, Metrics, Transition, Tree
from jaxrl_course.envs.task import Task
from jaxrl_course.ops.returns import explained_variance, gae, standardize
from jaxrl_course.rollout.minibatches import check_minibatches, scan_minibatches

Vector = Float[Array, "parameters"]


class TRPO(RolloutAgent):
    """Trust region policy optimisation: a natural-gradient step, kept within a KL bound.

    `optimizer` and `learning_rate` are the critic's.

    References:
        Schulman et al. (2015), Trust Region Policy Optimization.
    """

    target_kl: float = setting(0.01, "Largest mean KL of one policy step.", POSITIVE)
    damping: float = setting(0.1, "Added to the diagonal of the Fisher matrix.", POSITIVE)
    conjugate_gradient_steps: int = setting(10, "For the natural gradient.", COUNT)
    line_search_steps: int = setting(10, "Lengths tried before a step is given up.", COUNT)
    epochs: int = setting(4, "Passes over each rollout.", COUNT)
    minibatches: int = setting(4, "Gradient steps in each pass.", POSITIVE)

    def step(self, task: Task, state: State, key: Key, clock: Clock) -> tuple[State, Metrics]:
        rollout_key, shuffle_key = jax.random.split(key)
        networks = self.networks(task, state.params, state.normalizer)
        state, steps, metrics = self._rollout(
            task, state, networks.actor, rollout_key, self.rollout_length, clock
        )

        value, next_value, _ = networks.critic.before_and_after(steps, ())
        value, next_value = value[..., 0], next_value[..., 0]
        reward, discount = self._rewards(task, state, steps), steps.discount(self.gamma)
        advantage = gae(reward, discount, steps.done, value, next_value, self.trace_lambda)
        metrics["explained_variance"] = explained_variance(value, value + advantage)

        with jax.default_matmul_precision("highest"):  # Conjugate gradients magnify rounding.
            actor, improved = self.improve(task, state, steps, standardize(advantage))
        state, fitted = self.fit(task, state, (steps.obs, value + advantage), shuffle_key, clock)
        state = state._replace(params=state.params | {"actor": actor})
        return self.observe(state, steps), metrics | improved | fitted

    def improve(
        self, task: Task, state: State, steps: Transition, advantage: Float[Array, "T B"]
    ) -> tuple[Tree, Metrics]:
        old, unravel = ravel_pytree(state.params["actor"])
        actor = self.policy(task, state)
        head = actor.head

        def outputs(flat: Vector) -> Array:
            network = actor.network.replace(params=unravel(flat), precision="highest")
            return actor.replace(network=network).outputs(steps.obs)[0]

        acted = outputs(old)  # `steps.output`, but exact

        def gain(output: Array) -> Array:
            log_ratio = head.log_prob(output, steps.action) - head.log_prob(acted, steps.action)
            return (
                jnp.exp(log_ratio) * advantage + self.entropy_coef * head.entropy(output)
            ).mean()

        def kl(output: Array) -> Array:
            return head.kl(acted, output).mean()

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

        _, accepted, candidate, moved = bounded_while(
            lambda search: ~search[1],
            attempt,
            (jnp.int32(0), jnp.array(False), old, jnp.zeros(())),
            self.line_search_steps,
        )
        return unravel(jnp.where(accepted, candidate, old)), {
            "kl": jnp.where(accepted, moved, 0.0),
            "step_accepted": accepted,
            "entropy": head.entropy(steps.output).mean(),
        }

    def fit(
        self, task: Task, state: State, data: tuple[Tree, Array], key: Key, clock: Clock
    ) -> tuple[State, Metrics]:
        """Regress the critic on `data`: observations, and their targets."""

        def update(carry: Tree, minibatch: Tree) -> tuple[Tree, Array]:
            obs, target = minibatch

            def loss(critic: Tree) -> tuple[Array, Array]:
                networks = self.networks(task, state.params | {"critic": critic}, state.normalizer)
                total = 0.5 * ((networks.value(obs) - target) ** 2).mean()
                return total, total

            critic, moments, total = self.descend(loss, carry[0], carry[1], clock)
            return (critic, moments), total

        first = (state.params["critic"], state.optimizer)
        (critic, moments), losses = scan_minibatches(
            update, first, data, key, self.epochs, self.minibatches, False
        )
        state = state._replace(params=state.params | {"critic": critic}, optimizer=moments)
        return state, {"value_loss": losses.mean()}

    def init(self, task: Task, key: Key) -> State:
        state = super().init(task, key)
        return state._replace(optimizer=self.optimizer_state(state.params["critic"]))

    def validate(self) -> None:
        check_minibatches(self.num_envs, self.rollout_length, self.minibatches, False)


def conjugate_gradient(product: Callable[[Vector], Vector], b: Vector, steps: int) -> Vector:
    """Solve product(x) = b approximately, for a positive definite matrix."""

    def improve(carry: tuple[Vector, Vector, Vector]) -> tuple[Vector, Vector, Vector]:
        x, residual, direction = carry
        bent, error = product(direction), residual @ residual
        length = error / (direction @ bent)
        x, residual = x + length * direction, residual - length * bent
        return x, residual, residual + residual @ residual / error * direction

    enough = jnp.maximum(1e-10 * (b @ b), 1e-24)
    first = (jnp.zeros_like(b), b, b)
    return bounded_while(lambda carry: carry[1] @ carry[1] > enough, improve, first, steps)[0]
