"""A name from another library gets an error that gives ours."""

import pytest
from helpers import quiet

import jaxrl_course as rl
from jaxrl_course.catalog import registry
from jaxrl_course.core import other_names


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: rl.PPO(gae_lambda=0.9), "'gae_lambda'. Here it is called trace_lambda"),
        (lambda: rl.PPO().replace(ent_coef=0.0), "called entropy_coef"),
        (lambda: rl.preset("sac", ent_coef=0.1), "called initial_temperature"),
        (lambda: rl.PPO(n_steps=128), "called rollout_length"),
        (lambda: rl.PPO(batch_size=64), "called minibatches, which counts"),
        (lambda: rl.A2C(NUM_STEPS=5), "called rollout_length"),
        (lambda: rl.DQN(total_timesteps=5), "to the run, as steps"),
        (lambda: rl.DQN(gama=0.9), "Nearest: gamma"),
        (lambda: quiet("ppo", "GridWorld-v0", sweep={"vf_coef": [1]}), "called value_coef"),
        (lambda: rl.make("CartPole-v1", max_episode_steps=9), "called max_steps_in_episode"),
        (lambda: rl.make("HalfCheetah-v5"), "gymnasium/HalfCheetah-v5"),
        (lambda: rl.make("Cartpole-v1"), "Nearest: CartPole-v1"),
    ],
)
def test_the_error_gives_our_name(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.parametrize("flag", [["--gae-lambda", "0.9"], ["--gae_lambda=0.9"]])
def test_on_the_command_line(jaxrl, flag):
    status, _, message = jaxrl("train", "ppo", "GridWorld-v0", *flag)
    assert (status, "called trace_lambda" in message) == (2, True)


def test_every_name_that_is_offered_exists():
    ours = {name for agent in registry.AGENTS for name in registry.agent_class(agent).fields()}
    ours |= {*rl.language.GRPO.fields(), *rl.language.Chat.fields()}
    assert other_names._THEIRS.keys() <= ours | rl.Task.fields().keys()


def test_an_unknown_keyword_is_a_type_error_too_unless_a_subclass_takes_it():
    class Mine(rl.PPO):
        def __init__(self, lr):
            super().__init__(learning_rate=lr)

    assert Mine(lr=0.25).learning_rate == 0.25
    with pytest.raises(TypeError):
        rl.PPO(lr=0.25)
