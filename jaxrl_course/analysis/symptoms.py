"""The ways in which a run fails, each as a rule over what the run logged.

Some signs are normal in a run that has learned: a solved maze needs no entropy, and the best
control is often at full force. Those count only in a run that gained little over random actions.
docs/troubleshooting.md gives each threshold.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

Curve = Float[np.ndarray, "windows"]


class Score(NamedTuple):
    """A mean return, and the number of episodes behind it."""

    mean: float
    episodes: float


class RandomPlay(NamedTuple):
    """The returns of random actions on a run's task."""

    score: Score
    std: float
    length: float  # of a mean episode

    @property
    def single_steps(self) -> bool:
        """Then most of `std` is noise that no policy can remove."""
        return self.length == 1

    def is_slower_than(self, score: float, length: float) -> bool:
        """Where random actions get to the goal as well, a run has learned if it is far quicker."""
        return score > 0 and score >= self.score.mean and length < self.length / 2

    def beaten_by(self, score: Score) -> bool:
        """By three standard errors, and by enough to matter."""
        error = math.sqrt(1 / self.score.episodes + 1 / max(score.episodes, 1))
        least = 0.05 if self.single_steps else 0.25
        return score.mean > self.score.mean + self.std * max(min(3 * error, 1.0), least)


class Record(NamedTuple):
    """What is known of one run."""

    settings: Mapping[str, Any]  # the agent's
    curves: Mapping[str, Curve]  # without the windows that saw no sample
    diverged_at: float  # the step, or NaN
    evaluation: Score | None
    training: Score | None  # over the last tenth of the curve
    random: RandomPlay | None  # None if it plainly learned, or there is nothing to compare
    on_policy: bool  # Its training returns measure the policy that it learns.
    continuous: int  # how many dimensions its actions have
    possible_values: tuple[float, float] | None  # in the units of its critic
    # For a language model, whether its rows differ in more than their prompts. Otherwise None.
    answers_differ: bool | None = None

    @property
    def learned_to_reply(self) -> bool:
        """A language model's return came half way from its first to the best that was seen."""
        returns, best = self.curve("episode_return"), self.curve("max_return").max(initial=-np.inf)
        return bool(len(returns)) and best > returns[0] and late(returns) >= (returns[0] + best) / 2

    @property
    def gained_little(self) -> bool:
        """Less than the spread of random episodes' returns."""
        if self.random is None:
            return False
        if self.random.single_steps:
            return not any(x and self.random.beaten_by(x) for x in (self.evaluation, self.training))
        score = (self.training if self.on_policy else None) or self.evaluation or self.training
        return score is not None and score.mean <= self.random.score.mean + self.random.std

    def curve(self, name: str) -> Curve:
        return self.curves.get(name, np.zeros(0))

    def advice(self, **by_setting: str) -> str:
        """The sentences for the settings that this agent has."""
        return " ".join(text for name, text in by_setting.items() if name in self.settings)


class Finding(NamedTuple):
    problem: str
    evidence: str
    advice: str


def late(curve: Curve) -> float:
    """The mean of the last tenth, or NaN."""
    return float(np.mean(curve[-max(1, len(curve) // 10) :])) if len(curve) else math.nan


def _diverged(run: Record) -> Iterator[Finding]:
    if not math.isnan(run.diverged_at):
        yield Finding(
            "diverged",
            f"Its parameters or returns stopped being finite by step {run.diverged_at:,.0f}.",
            "Look for a NaN in the task with rl.check_task. " * (run.answers_differ is None)
            + run.advice(learning_rate="Lower learning_rate.", max_grad_norm="Set max_grad_norm."),
        )


def _no_reward(run: Record) -> Iterator[Finding]:
    """Every episode returned the same, and no more than random actions do."""
    returns, score = run.curve("episode_return"), run.evaluation or run.training
    if not len(returns) or run.random is None or score is None:
        return
    same = np.allclose([*returns, score.mean], returns[0], rtol=1e-5, atol=0)
    alike = run.random.score.mean - returns[0] <= run.random.std or returns[0] == 0
    if same and alike and not run.random.beaten_by(score):
        yield Finding(
            "no reward ever seen",
            f"Every episode returned {returns[0]:.4g}, so no action ever did better than another.",
            "Check that the reward can be earned within max_steps_in_episode. "
            + run.advice(
                exploration_hold="Raise exploration_hold, to explore further.",
                hindsight="If the task has goals, set hindsight=4.",
                bonus_coef="Add a bonus for novelty, with bonus_for.",
            )
            + " Or shape the reward with rl.PotentialShaping.",
        )


def _impossible_values(run: Record) -> Iterator[Finding]:
    if run.possible_values is None:
        return
    (low, high), value = run.possible_values, late(run.curve("q_value"))
    slack = max((high - low) / 2, 1.0)  # A running reward scale moves, and values lag behind it.
    if value > high + slack or value < low - slack:
        yield Finding(
            "values beyond any possible return",
            f"The mean Q value ended at {value:.4g}, but the rewards seen allow only {low:.4g} to "
            f"{high:.4g}.",
            run.advice(
                layer_norm="Set layer_norm=True.",
                learning_rate="Lower learning_rate or gamma.",
                target_period="Raise target_period.",
                critics="Lower tau.",
                conservatism="Raise conservatism.",
            ),
        )


def _huge_kl(run: Record) -> Iterator[Finding]:
    """One wild update can end all learning, and then the later ones are small."""
    kl = np.nan_to_num(run.curves.get("approx_kl", run.curve("kl")), nan=np.inf)
    if len(kl) and (np.mean(kl > 0.2) >= 0.25 or (kl.max() > 0.5 and run.gained_little)):
        yield Finding(
            "huge KL",
            f"Updates moved the policy by a KL of up to {kl.max():.3g}, where 0.01 is usual.",
            run.advice(
                clip_range="Lower learning_rate, epochs or clip_range.",
                target_kl="Set target_kl=0.02.",
            ),
        )


def _collapsed_entropy(run: Record) -> Iterator[Finding]:
    """The floor is a choice that is 99.7% certain, or a standard deviation of 0.02."""
    entropy, floor = run.curve("entropy"), -2.5 * run.continuous or 0.02
    if run.gained_little and late(entropy) < floor:
        yield Finding(
            "collapsed entropy",
            f"The entropy ended at {late(entropy):.2g}, and was first under {floor:g} after "
            f"{(np.argmax(entropy < floor) + 1) / len(entropy):.0%} of the run. The policy "
            "stopped exploring before it had learned.",
            run.advice(
                learning_rate="Lower learning_rate.",
                entropy_coef="Raise entropy_coef.",
                target_entropy="Raise target_entropy or initial_temperature.",
                **{"initial_std": "Raise initial_std."} if run.continuous else {},
            ),
        )


def _saturated_actions(run: Record) -> Iterator[Finding]:
    if run.gained_little and (share := late(run.curve("saturated_actions"))) > 0.85:
        yield Finding(
            "saturated actions",
            f"At the end, {share:.0%} of the actions were at a bound, where gradients vanish.",
            run.advice(
                learning_rate="Lower learning_rate.",
                initial_std="Lower initial_std or entropy_coef.",
                normalize_observations="Keep normalize_observations on.",
                layer_norm="Set layer_norm=True.",
            ),
        )


def _useless_critic(run: Record) -> Iterator[Finding]:
    """At its best, since once a task is solved there may be no variance left to explain."""
    explained = run.curve("explained_variance")
    if len(explained) < 10 or not late(run.curve("episode_length")) > 2:
        return
    best = np.quantile(explained, 0.9 if run.gained_little else 1.0)
    loss = run.curve("value_loss")
    if len(loss) and late(loss) < loss[0] / 10 and not run.gained_little:
        return  # It fits its targets, and they hardly vary.
    if best < 0.1 and run.settings.get("cost_limit") is None:  # Then the cost may be what varies.
        yield Finding(
            "critic explains nothing",
            f"The explained variance stayed under {max(best, 0.01):.2g} for nearly all of the run, "
            "where 1 is a perfect critic.",
            run.advice(
                normalize_rewards="Keep normalize_rewards and normalize_observations on.",
                value_coef="Raise value_coef.",
                recurrent="If the observation hides part of the state, set recurrent=True.",
            ),
        )


def _forgot(run: Record) -> Iterator[Finding]:
    """It lost three quarters of a gain that it had held, and that stood out from the noise."""
    returns = run.curve("episode_return")
    if len(returns) < 20 or run.training is None:
        return
    width = len(returns) // 10
    peak = np.convolve(returns, np.ones(width) / width, "valid").max()
    gain, noise = peak - returns[0], np.abs(np.diff(returns)).mean()
    final = max(x.mean for x in (run.training, run.evaluation) if x)
    if gain > 5 * noise and final < peak - 0.75 * gain and run.settings.get("cost_limit") is None:
        yield Finding(
            "forgot what it learned",
            f"The return rose from {returns[0]:.4g} to {peak:.4g}, and fell back to {final:.4g}.",
            run.advice(
                learning_rate="Lower learning_rate.",
                anneal_learning_rate="Keep anneal_learning_rate on.",
                layer_norm="Set layer_norm=True.",
            )
            + " Train with evaluations=20 to keep the best policy.",
        )


def _no_better_than_random(run: Record) -> Iterator[Finding]:
    random, final, training = run.random, run.evaluation, run.training
    if random is None or any(_no_reward(run)):
        return
    scores = {"in its evaluation": final, "at the end of training": training}
    said = " and ".join(f"{x.mean:.4g} {when}" for when, x in scores.items() if x)
    evidence = f"It returned {said}. Random actions return {random.score.mean:.4g}."
    trained_well = training is not None and random.beaten_by(training)
    ended_well = final is not None and random.beaten_by(final)
    fall = training.mean - final.mean if training and final else 0.0
    if not trained_well and (not ended_well or (run.on_policy and training is not None)):
        advice = "Train for more steps. " + run.advice(
            learning_rate="Sweep learning_rate.",
            entropy_coef="Lower entropy_coef if the entropy never fell.",
            warmup_steps="Keep warmup_steps well under steps.",
            gamma="Check that gamma reaches as far as the reward.",
        )
        yield Finding("no better than random", evidence, advice)
    elif not (ended_well or random.single_steps) and fall > random.std:
        advice = "Without its random actions it gets stuck. Train for more steps. " + run.advice(
            entropy_coef="Lower entropy_coef or gamma.",
            recurrent="If the observation hides part of the state, set recurrent=True.",
        )
        yield Finding("no better than random", evidence, advice)


def _truncated_replies(run: Record) -> Iterator[Finding]:
    if (share := late(run.curve("truncated"))) > 0.5:
        yield Finding(
            "truncated replies",
            f"At the end, {share:.0%} of the conversations were cut short by a limit.",
            "Raise the task's max_new_tokens, or with tools its max_steps_in_episode. If replies "
            'should be short, give less reward to a message that has "truncated": True.',
        )


def _collapsed_replies(run: Record) -> Iterator[Finding]:
    """A policy that has learned its task may be certain, but it does not say one thing to all."""
    same, entropy = late(run.curve("same_reply")), run.curve("entropy")
    advice = "Lower learning_rate, or set kl_coef. Check that no trick earns part of the reward."
    if same >= 0.9 and (run.answers_differ or not run.learned_to_reply):
        evidence = f"At the end, {same:.0%} of the replies to different prompts were the same."
        yield Finding("collapse", evidence, advice)
    elif late(entropy) < 0.02 < entropy[0] / 5 and not run.learned_to_reply:
        evidence = f"The entropy of a token fell from {entropy[0]:.2g} to {late(entropy):.2g}."
        yield Finding("collapse", f"{evidence} It stopped exploring before it had learned.", advice)


def _groups_without_signal(run: Record) -> Iterator[Finding]:
    """They are normal once every reply is right."""
    shares, returns = run.curve("groups_without_signal"), run.curve("episode_return")
    if len(shares) and (share := shares[len(shares) // 2 :].mean()) >= 0.9:
        if run.learned_to_reply:
            return
        yield Finding(
            "groups without signal",
            f"In the second half, {share:.0%} of the groups had equal rewards, and so no gradient. "
            f"The return ended at {late(returns):.4g}.",
            "If no reply earns the reward, start from SFT, add easier rows or give partial credit. "
            "If all do, add harder rows. A larger group_size or temperature gives more variety.",
        )


# Causes come before their effects.
_RULES: tuple[Callable[[Record], Iterator[Finding]], ...] = (
    *(_no_reward, _impossible_values, _huge_kl, _collapsed_entropy, _saturated_actions),
    *(_useless_critic, _forgot, _no_better_than_random),
)
_LANGUAGE_RULES = _truncated_replies, _huge_kl, _collapsed_replies, _groups_without_signal, _forgot


def findings(run: Record) -> list[Finding]:
    """Everything that is wrong with a run. After a divergence, its other figures mean nothing."""
    rules = _RULES if run.answers_differ is None else _LANGUAGE_RULES
    found = list(_diverged(run)) or [x for rule in rules for x in rule(run)]
    return [x._replace(advice=" ".join(x.advice.split())) for x in found]
