"""What is refused before training, and what is reported after it.

Some settings would train with no error, and give another experiment than the user meant. Only a new
experiment is refused for those, so that one in a folder can always be finished.
"""

import warnings

import jax
import numpy as np

from jaxrl_course.agents.agent import Agent
from jaxrl_course.agents.neural import NeuralAgent
from jaxrl_course.agents.off_policy.actor_critic import OffPolicyActorCritic
from jaxrl_course.agents.optimizers import REPLACED_SETTINGS, NotPassedIn, Optimizer
from jaxrl_course.catalog.registry import AGENTS
from jaxrl_course.compiled.loop import begin, state_shapes
from jaxrl_course.compiled.memory import check_count
from jaxrl_course.core.errors import InputError
from jaxrl_course.envs.adapters.gymnax_task import GymnaxTask
from jaxrl_course.envs.check import check_default_limit, check_indices, check_shapes
from jaxrl_course.envs.task import Task
from jaxrl_course.envs.vec_env import vec_env
from jaxrl_course.envs.wrappers import Randomize, Wrapper, unwrapped
from jaxrl_course.experiment.result import Result
from jaxrl_course.experiment.snapshot import LOG_MEAN
from jaxrl_course.experiment.spec import Experiment
from jaxrl_course.experiment.warm_start import first_arrays
from jaxrl_course.language.agent import LanguageAgent
from jaxrl_course.language.chat import LanguageTask
from jaxrl_course.networks.user_modules import as_in_training
from jaxrl_course.presets.lookup import tuned_for
from jaxrl_course.rollout.envs import NO_VALID_ACTION
from jaxrl_course.rollout.stream import OUTSIDE


def check_experiment(experiment: Experiment, is_new: bool) -> None:
    """Everything that can be checked before compiling. It plays a few random episodes."""
    check_count(experiment.size)
    check_can_train(experiment)
    if is_new:
        check_new(experiment)
    for runs in () if isinstance(experiment.task, LanguageTask) else experiment.groups:
        check_indices(experiment.variant(runs[0]).task)


def check_can_train(experiment: Experiment) -> None:
    """Raise ValueError if the agent does not fit the task at any point of the sweep."""
    check_optimizers(experiment)
    for runs in experiment.groups:
        agent, task = experiment.variant(runs[0])
        if not isinstance(agent, LanguageAgent):
            check_shapes(task)
        agent.check(task)
        experiment.budget(runs[0])
        first_arrays(experiment, runs[:1])


def check_optimizers(experiment: Experiment) -> None:
    optimizers = [Optimizer.of(variant.agent) for variant in experiment.variants]
    if any(isinstance(x.given, NotPassedIn) for x in optimizers):
        raise InputError(NotPassedIn.ADVICE)
    replaced = [("agent", name) for name in REPLACED_SETTINGS]
    idle = [name for name, owner in experiment.swept.items() if owner in replaced]
    if idle and all(x.finished for x in optimizers):
        raise InputError(
            f"Sweeping {idle[0]} would change nothing: a finished optimizer is used as given. "
            "Pass a function of the learning rate, such as optimizer=optax.adamw."
        )


def check_new(experiment: Experiment) -> None:
    check_settings_apply(experiment)
    for runs in () if isinstance(experiment.task, LanguageTask) else experiment.groups:
        agent, task = experiment.variant(runs[0])
        check_default_limit(task)
        for name, module in agent._own_networks().items() if isinstance(agent, NeuralAgent) else ():
            source = getattr(module, "nnx_source", None)
            twins = name == "critic_network" and agent.settings().get("critics", 1) > 1
            if source and source.fixed and (twins or len(experiment.seeds) > 1):
                raise InputError(
                    f"Every {'critic' if twins else 'seed'} would start from the weights of this "
                    f"one NNX module. For weights of their own, pass {name}=lambda rngs: "
                    f"{source}(..., rngs=rngs). If they are pretrained, pass {name}=lambda rngs: "
                    "module."
                )


def check_settings_apply(experiment: Experiment) -> None:
    for agent, task in experiment.variants:
        check_parameters(task)
        if isinstance(agent, NeuralAgent):
            _check_optimizer(agent, task)
    for runs in experiment.groups:
        _check_agent(*experiment.variant(runs[0]))


def check_parameters(task: Task, drawn: frozenset[str] = frozenset()) -> None:
    if isinstance(task, Wrapper):
        check_parameters(task.task, drawn.union(task.ranges if isinstance(task, Randomize) else ()))
    elif isinstance(task, GymnaxTask):
        task.check_parameters(drawn)


def _check_optimizer(agent: NeuralAgent, task: Task) -> None:
    settings = agent.settings()
    if settings.get("clip_separately") and not (agent.sets_step_size and agent.max_grad_norm):
        raise InputError("clip_separately would do nothing, since no max_grad_norm applies.")
    for name in () if agent.sets_step_size else ("learning_rate", "max_grad_norm", "weight_decay"):
        if name == "weight_decay" and not isinstance(agent, OffPolicyActorCritic):
            continue
        tuned = [tuned_for(x, task.name).get(name) for x in AGENTS]
        if settings[name] not in (None, agent.fields()[name].default, *tuned):
            raise InputError(
                f"{name} would do nothing: a finished optimizer is used as given. Put it in the "
                "optimizer, or pass a function of the learning rate, such as optax.adamw."
            )


def _check_agent(agent: Agent, task: Task) -> None:
    if vec_env(task).needs_normalizer:
        normalizer = state_shapes(agent, task).normalizer
        if not normalizer or None in normalizer:
            raise InputError(
                "The statistics of NormalizeObservation cannot be saved from a simulator, and "
                f"{type(agent).__name__} cannot keep them for these observations. Leave it out."
            )
    if isinstance(inner := unwrapped(task), GymnaxTask):
        inner.check_wrappers()
    if isinstance(agent, NeuralAgent) and "network" in agent._own_networks():
        network = agent.build(task, outputs=1)

        def call(key: jax.Array) -> None:
            network.replace(params=network.init(key))(network.example(), network.initial_carry(1))

        with as_in_training(True):  # Dropout raises here.
            jax.eval_shape(call, jax.random.key(0))
    if isinstance(agent, NeuralAgent) and "critic_network" in agent._own_networks():
        with as_in_training(True):
            jax.eval_shape(lambda key: begin(agent, task, key, 1), jax.random.key(0))


def check_result(result: Result) -> None:
    """Raise if the task broke its spaces in training. Warn of runs that diverged or got stuck."""

    def seen(metric: str) -> bool:
        return any(np.any(x.arrays.get(LOG_MEAN + metric, 0) > 0) for x in result._snapshots)

    if seen(OUTSIDE):
        name = result._experiment.task.name
        error = InputError(f"In training, {name} showed an observation outside its Discrete space.")
        vars(error)["result"] = result
        raise error
    if count := int(result.diverged.sum()):
        message = (
            f"{count} of {len(result.diverged)} runs diverged; `result.runs` says at which step."
        )
        warnings.warn(message, stacklevel=4)
    if seen(NO_VALID_ACTION) and not unwrapped(result._experiment.task)._has_dead_ends:
        warnings.warn(
            "The task showed states whose action_mask allows no action, and an arbitrary one was "
            f"taken. The metric {NO_VALID_ACTION} counts them in each episode.",
            stacklevel=4,
        )
