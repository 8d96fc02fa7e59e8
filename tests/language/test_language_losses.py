"""Losses and gradients beside TRL's, and the packing that they are computed on."""

import jax
import numpy as np
import pytest
import tiny_models as tiny
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_course as rl
from jaxrl_course.language.chat import NoTask
from jaxrl_course.language.learner import Learner, state_shardings
from jaxrl_course.language.packing import Transcript, packs
from jaxrl_course.ops import adam


def learner(agent, adapted, memory=2**40):
    model, params = adapted._transformer, dict(adapted._params)
    state = rl.State(params, adam.init(params))
    state = jax.device_put(state, state_shardings(model, state))
    reference = {} if agent._needs_reference else None
    return Learner(agent._settings_alone(), model, agent.model._weights, state, reference, memory)


def check_beside_trl(agent, adapted, examples, count, answers, case):
    gradient, sums = learner(agent, adapted).gradient(examples)
    assert sums["loss"] / count == pytest.approx(answers[f"{case}/loss"], abs=2e-6)
    for name, stacked in gradient.items():
        theirs = [answers[f"{case}/{name.replace('layers.', f'layers.{i}.')}"] for i in range(2)]
        assert np.abs(theirs).max() > 1e-3
        np.testing.assert_allclose(stacked / count, theirs, atol=2e-5 * np.abs(theirs).max())


def grpo_examples(agent, old):
    advantages = agent.advantages(np.float32(tiny.REWARDS)).ravel()
    return [
        [
            Transcript(
                prompt + reply,
                [False] * len(prompt) + sampled,
                {"log_prob": [0] * len(prompt) + [*logged[: len(reply)]], "advantage": advantage},
            )
        ]
        for prompt, reply, sampled, _, logged, advantage in zip(
            *tiny.grpo_batch(), old, advantages, strict=True
        )
    ]


@pytest.mark.parametrize("case", tiny.GRPO_CASES)
def test_grpo_has_the_loss_and_gradient_of_trl(case, model, adapted, answers):
    agent = rl.language.GRPO(model, group_size=4, **tiny.GRPO_CASES[case])
    examples = grpo_examples(agent, answers[f"{case}/old"])
    count = sum(sum(x.trained) for (x,) in examples)
    check_beside_trl(agent, adapted, examples, count, answers, case)
    assert 0.1 < learner(agent, adapted).gradient(examples)[1]["clip_fraction"] / count < 0.9


@pytest.mark.parametrize(("tokens", "remat", "passes"), [(None, None, 1), (64, True, 3)])
def test_dpo_has_those_of_trl_in_any_number_of_passes(
    tokens, remat, passes, model, adapted, answers
):
    agent = rl.language.DPO(model, tiny.PAIRS, tokens_per_pass=tokens, remat=remat)
    examples = [agent.example(row, NoTask()) for row in agent.pairs]
    assert len(learner(agent, adapted).plan(examples)) == passes
    check_beside_trl(agent, adapted, examples, 3, answers, "dpo")


def test_sft_has_the_cross_entropy_of_the_replies_alone(model):
    rows = [[("user", "Hi"), ("assistant", "Yes?"), ("user", "Bye"), ("assistant", "OK")]]
    rows = [[{"role": role, "content": text} for role, text in row] for row in rows]
    result = rl.run(rl.language.SFT(model, rows, batch_size=1), steps=1, progress=False)
    tokens = np.array(model.tokenizer.apply_chat_template(rows[0])["input_ids"])
    log_probs = np.asarray(jax.nn.log_softmax(model.logits(tokens[None])[0]))
    first, second = np.flatnonzero(tokens == tiny.END)[1::2]
    at = np.r_[first - 4 : first + 1, second - 2 : second + 1]  # "Yes?" and "OK", each with its end
    assert result.curves["loss"][0] == pytest.approx(-log_probs[at - 1, tokens[at]].mean(), 1e-5)


def test_short_memory_brings_remat_then_more_passes_then_an_error(tmp_path):
    model = rl.language.load(tiny.write(tmp_path, layers=12))
    agent = rl.language.SFT(model, [{"prompt": "a", "completion": "b"}])
    adapted = agent.policy(NoTask(), agent.init(NoTask(), jax.random.key(0)))
    examples = [[Transcript.of_reply([i], range(30))] for i in range(8)]

    def planned(memory):
        own = learner(agent, adapted)
        own.memory = memory
        sizes = [len(x.tokens) for x in own.plan(examples)]
        return sizes, own.passes[sizes[0]]

    sizes, ample = planned(2**40)
    assert (sizes, ample.remat) == ([256], False)
    sizes, tight = planned(ample.bytes - 1)
    assert (sizes, tight.remat) == ([256], True)
    assert planned(tight.bytes - 1)[0] == [128, 128]
    with pytest.raises(ValueError, match="Learning from 64 tokens at once needs"):
        planned(1000)


SEQUENCES = st.lists(st.lists(st.integers(1, 2), min_size=2, max_size=40), min_size=1, max_size=12)


@given(SEQUENCES, st.sampled_from([64, 512]))
def test_each_target_sees_exactly_its_own_prefix(sequences, most):
    examples = [[Transcript.of_reply(x[:1], x[1:], number=i)] for i, x in enumerate(sequences)]
    found, parts = [], list(packs(examples, most))
    for pack in parts:
        order, targets = np.arange(len(pack.tokens)), pack.targets
        assert len(order) <= most
        for i in np.flatnonzero(targets.valid):
            seen = (order <= targets.source[i]) & (targets.source[i] < pack.ends)
            assert pack.positions[seen].tolist() == [*range(seen.sum())]
            found.append((targets.values["number"][i], [*pack.tokens[seen], targets.token[i]]))
    wanted = [(i, x[:n]) for i, x in enumerate(sequences) for n in range(2, len(x) + 1)]
    assert sorted(found) == sorted(wanted)
    if len(parts) == 1:
        prefixes = {tuple(x[:-1]) for _, x in wanted}
        assert np.count_nonzero(parts[0].tokens) == len(prefixes)
