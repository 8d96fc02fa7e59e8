"""SmolLM2-135M-Instruct, and the peers themselves. These download the model, and need .venv-trl."""

import runpy
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny_models as tiny
from helpers import ROOT
from peers.workloads import BARE_SUM, SUMS, sum_reward, sum_rows

import jaxrl_course as rl
from jaxrl_course.language.generation import Sampling

pytestmark = pytest.mark.slow
PYTHON = ROOT / ".venv-trl" / "bin" / "python"
TOKENS, MASK = tiny.padded_batch()


@pytest.fixture(scope="module")
def real():
    return rl.language.load(SUMS["model"], dtype="float32")


@pytest.fixture
def with_torch(tmp_path):
    if not PYTHON.exists():
        pytest.skip("`make test-all` installs the peers.")

    def answers(what, *source):
        script = Path(__file__).with_name("with_torch.py")
        subprocess.run([PYTHON, script, what, tmp_path / "answers.npz", *source], check=True)
        return dict(np.load(tmp_path / "answers.npz"))

    return answers


def check_the_same(model, theirs):
    difference = np.abs(model.logits(TOKENS, MASK) - theirs["logits"])[MASK > 0].max()
    print(f"The logits differ by at most {difference:.2g}.")
    assert difference < 1e-3
    assert [model.reply(x, 40) for x in tiny.PROMPTS] == [theirs["text.0"], theirs["text.1"]]


def sums():
    rows, unseen = sum_rows(BARE_SUM)
    return rl.language.Chat(rows, sum_reward, eval_rows=unseen, max_new_tokens=10)


def test_the_stored_answers_are_the_peers(answers, with_torch):
    fresh = with_torch("tiny")
    assert fresh.keys() == answers.keys()
    for name in (x for x in fresh if "/text." not in x):
        np.testing.assert_allclose(fresh[name], answers[name], atol=2e-5, err_msg=name)


def test_the_real_model_is_that_of_transformers(real, with_torch):
    check_the_same(real, with_torch("model", SUMS["model"]))


def test_a_whole_model_that_was_exported_loads_in_transformers(tmp_path, with_torch):
    model = rl.language.load(tiny.write(tmp_path / "base", "qwen3"))
    agent = rl.language.DPO(model, tiny.PAIRS, lora_rank=None, learning_rate=1e-2)
    policy = rl.run(agent, steps=16, progress=False).policy()
    policy.export(tmp_path / "whole")
    check_the_same(policy, with_torch("model", tmp_path / "whole"))


def test_it_resumes_bit_for_bit_and_its_adapter_loads_in_peft(real, tmp_path, with_torch):
    def interrupt(progress):
        raise KeyboardInterrupt

    agent, options = rl.language.GRPO(real, num_envs=12), {"eval_episodes": 0, "progress": False}
    with pytest.raises(KeyboardInterrupt):
        rl.run(agent, sums(), 96, directory=tmp_path / "run", callback=interrupt, **options)
    resumed = rl.resume(tmp_path / "run", task=sums(), progress=False)
    unbroken = rl.run(agent, sums(), 96, **options)
    jax.tree.map(np.testing.assert_array_equal, resumed.state(), unbroken.state())
    resumed.policy().export(tmp_path / "adapter")
    check_the_same(resumed.policy(), theirs := with_torch("model", tmp_path / "adapter"))
    assert np.abs(real.logits(TOKENS, MASK) - theirs["logits"])[MASK > 0].max() > 0.1


def test_no_bit_of_a_reply_depends_on_its_slot_or_its_neighbours(real):
    def played(refill):
        each = []
        for i, length in enumerate([70, 3, 9, 2, 30, 5, 1, 12, 40, 4, 6, 8, 20, 3, 7]):
            asked = [{"role": "user", "content": "Tell me more. " * (i // 2 + 1)}]
            each += real._begin(real._rules(max_new_tokens=length), asked)
        real._generate(each, Sampling(jax.random.key(0), 1.0, 7, refill=refill))
        return [(x.tokens, x.log_probs) for x in each]

    assert played(True) == played(False)


def test_grpo_learns_sums_on_every_seed(real):
    assert rl.evaluate(real, sums())["episode_return"].mean() < 0.4
    agent = rl.language.GRPO(real, **{x: SUMS[x] for x in ("lora_targets", "learning_rate")})
    returns = rl.run(agent, sums(), 992, seeds=[1000, 1001, 1002], progress=False).returns
    print(returns)
    assert returns.min() > 0.8 and returns.mean() >= 0.9  # One seed's standard error is 0.03.


def test_grpo_learns_to_use_the_calculator():
    found = runpy.run_path(str(ROOT / "examples" / "calculator.py"))["main"]()
    assert (found["after GRPO"] >= np.maximum(0.8, found["after SFT"] + 0.2)).all()
