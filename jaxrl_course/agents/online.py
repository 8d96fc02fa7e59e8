"""The base of deep agents that learn by interacting: it collects rollouts and scales rewards."""

from typing import Any

from jaxtyping import Array, Float

from jaxrl_course.agents.agent import State
from jaxrl_course.agents.neural import NeuralAgent
from jaxrl_course.agents.reward_scaler import RewardScaler
from jaxrl_course.backends.random import fan_out
from jaxrl_course.core.settings import POSITIVE, UNIT, setting
from jaxrl_course.core.types import Key, Metrics, Transition, Tree
from jaxrl_course.envs.task import Task
from jaxrl_course.envs.vec_env import vec_env
from jaxrl_course.networks.inputs import update_normalizer
from jaxrl_course.policies.policy import Policy
from jaxrl_course.rollout.envs import stagger, start_envs
from jaxrl_course.rollout.stream import stream


class OnlineAgent(NeuralAgent):
    """The base for a deep method of your own that learns by interacting with a task.

    Subclass it, and write `steps_per_iteration`, `init`, `step` and `policy`. Its methods build
    networks, collect rollouts, normalise observations and rewards, and take gradient steps.
    """

    num_envs: int = setting(16, "Environments stepped in parallel by each run.", POSITIVE)
    gamma: float = setting(0.99, "Discount factor.", UNIT)
    normalize_observations: bool = setting(True, "By the mean and variance of those seen.")
    normalize_rewards: bool = setting(False, "By the running size of the discounted return.")
    reward_scale: float = setting(1.0, "Multiplies rewards for learning only.", POSITIVE)
    stagger_episodes: bool = setting(False, "Cut first episodes short, so that they end in turn.")

    def start(self, task: Task, params: Tree, key: Key, **fields: Any) -> State:
        """Build the first state, for `init` to return.

        Args:
            task: The task to train on.
            params: The networks' first parameters.
            key: Draws the first episodes.
            **fields: Any other fields of `State`, such as `target`.

        Returns:
            A state with `params`, the optimiser's state, new episodes and empty statistics.
        """
        state = State(params, self.optimizer_state(params))._replace(**fields)
        if self.normalize_observations or vec_env(task).needs_normalizer:
            state = state._replace(normalizer=self._inputs(task).new_normalizer())
        if self.normalize_rewards:
            scaler = RewardScaler.start(self.num_envs, *task._agent_axis)
            state = state._replace(reward_scaler=scaler)
        envs = start_envs(task, self.policy(task, state), fan_out(key, (self.num_envs,)))
        staggers = self.settings().get("stagger_episodes")
        return state._replace(lanes=stagger(task, envs) if staggers else envs)

    def collect(
        self, task: Task, state: State, policy: Policy, key: Key, length: int
    ) -> tuple[State, Transition, Metrics]:
        """Collect a rollout in each of the `num_envs` environments.

        Args:
            task: The task that is trained on.
            state: Holds the episodes in progress.
            policy: Is sampled for the actions.
            key: Draws the actions, the steps and the resets.
            length: Steps in each environment.

        Returns:
            The new state; the steps, shaped (time, environment), with raw observations and rewards;
            and the episodes' metrics, for `step` to return.
        """
        envs, steps, episodes = stream(task, policy, state.lanes, key, length)
        steps = steps.for_each_agent()
        return self._see_rewards(state._replace(lanes=envs), steps), steps, dict(episodes)

    def scaled(self, state: State, reward: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Return `reward` as a critic should learn it.

        It is divided by the running size in `state`, with `normalize_rewards`, and multiplied by
        `reward_scale`.
        """
        if state.reward_scaler is not None:
            reward = reward / state.reward_scaler.moments.root_mean_square
        return reward * self.reward_scale

    def observe(self, state: State, steps: Transition) -> State:
        """Return `state` with the observations of `steps` added to its normaliser.

        An on-policy agent calls this last, so that it learns on the inputs that it acted on.
        """
        return state._replace(normalizer=update_normalizer(state.normalizer, steps.obs))

    def _rollout(
        self, task: Task, state: State, policy: Policy, key: Key, length: int
    ) -> tuple[State, Transition, Metrics]:
        """`collect`, with the reward scale taken from the steps as a subclass has changed them."""
        after, steps, metrics = self.collect(task, state, policy, key, length)
        after = after._replace(reward_scaler=state.reward_scaler)
        return self._see_rewards(after, steps), steps, metrics

    def _see_rewards(self, state: State, steps: Transition) -> State:
        scaler = state.reward_scaler
        scaler = scaler and scaler.update(steps.reward, steps.done, self.gamma)
        return state._replace(reward_scaler=scaler)
