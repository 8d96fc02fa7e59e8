"""Search an agent's settings: ask Optuna for a batch of trials, train them, tell it the scores."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxrl_course.backends.hardware import Hardware
from jaxrl_course.compiled.memory import check_count
from jaxrl_course.core.imports import import_extra
from jaxrl_course.core.limits import RUNS, SETTINGS, within
from jaxrl_course.core.settings import POSITIVE, checked
from jaxrl_course.experiment.checks import check_experiment, check_new
from jaxrl_course.experiment.manifest import with_former_defaults
from jaxrl_course.experiment.result import Result
from jaxrl_course.experiment.spec import Experiment
from jaxrl_course.experiment.trainer import Trainer
from jaxrl_course.study.search_space import Draw, SearchSpace
from jaxrl_course.study.trial_book import CONFIRMED, UNTUNED, TrialBook, stored_agent
from jaxrl_course.study.trials import COMPLETE, FINALIST, PAUSES, PRUNED, Trial, final, race
from jaxrl_course.study.tuned import Study


def tune(
    agent: Any,
    task: Any,
    space: Mapping[str, Any],
    steps: int | None = None,
    trials: int = 32,
    seeds: int | Iterable[int] = 4,
    *,
    batch: int | None = None,
    prune: bool = True,
    confirm: int = 16,
    directory: str | os.PathLike[str] | None = None,
    eval_episodes: int = 32,
    progress: bool = True,
    memory_limit: int | None = None,
) -> Study:
    """Search for the settings with the highest interquartile mean return.

    It needs the `tune` extra.

    Args:
        agent: As for `run`, like `task`, `steps`, `eval_episodes`, `progress` and `memory_limit`.
        space: For each setting, `(low, high)`, `(low, high, "log")` or a list of choices.
        trials: How many settings to try. None is tried twice, so a small space takes fewer.
        seeds: On which each trial is trained. The best four trials then get twice as many more.
        batch: Trials that train together. Optuna learns only between batches. By default, a quarter
            of the trials, and at least 8.
        prune: Stop the poorer half of a batch after a third of the steps, and again after two.
        confirm: How many new seeds train the winner, and the untuned agent beside it.
        directory: Where each batch is noted. The same call, or one with more trials, goes on.

    Returns:
        A `Study`, with the best settings and their result on new seeds.
    """
    experiment = Experiment.of(agent, task, steps, seeds, None, eval_episodes, 100)
    experiment = with_former_defaults(stored_agent(directory), experiment)
    checked("eval_episodes", eval_episodes, "int", POSITIVE)
    count, confirm = within("trials", trials, SETTINGS), within("confirm", confirm, RUNS)
    size = min(count, checked("batch", batch, "int | None", POSITIVE) or max(8, -(-count // 4)))
    prune, searched = checked("prune", prune, "bool"), SearchSpace(space, experiment)
    check_experiment(experiment, is_new=False)
    check_count(experiment.size * size)
    # Three sets of seeds: for the trials, twice as many for the final, and for the confirmation.
    used = len(experiment.seeds)
    later = experiment.grown(None, 3 * used + confirm).seeds[used:]
    optuna = import_extra("optuna", "tune", "Tuning")
    width, shown = _width(searched, size, prune), progress and not jax.process_index()
    options: dict[str, Any] = {"memory_limit": memory_limit}

    plan = {"trials": count, "batch": size, "prune": prune, "confirm": confirm}
    with TrialBook(directory, searched, plan) as book:
        if not book.trials:
            check_new(dataclasses.replace(experiment, seeds=later))
        count = min(count, searched.size)
        with tqdm(total=count, initial=len(book.trials), unit="trial", disable=not shown) as bar:
            while len(book.trials) < count:
                draws = _ask(optuna, searched, book.trials, min(size, count - len(book.trials)))
                told = race(searched, draws, experiment.seeds, width, prune, **options)
                book.note(book.trials + told)
                bar.update(len(told))
        if not any(trial.state == FINALIST for trial in book.trials):
            book.note(final(searched, book.trials, later[:-confirm], width, **options))
        finalists = [trial for trial in book.trials if trial.state == FINALIST]
        best = searched.settings(max(finalists, key=lambda trial: trial.rank).draw)

        def on_new_seeds(settings: dict[str, Any], name: str) -> Result:
            agent, task = dataclasses.replace(experiment, sweep=[settings]).variant(0)
            anew = dataclasses.replace(experiment, agent=agent, task=task, seeds=later[-confirm:])
            return Trainer(anew, book.run_folder(name), width, progress=shown, **options).train()

        return Study(best, book.table(), on_new_seeds(best, CONFIRMED), on_new_seeds({}, UNTUNED))


def _width(space: SearchSpace, batch: int, prune: bool) -> int:
    """The runs in a batch. One width serves the whole search, so that it compiles once.

    A CPU is as fast with small batches, and can then leave out the trials that have stopped.
    """
    seeds = len(space.experiment.seeds)
    if not space.is_traced:  # Any trial may be alone with its program.
        return seeds
    narrow = prune and not Hardware.current().batches_runs
    return seeds * (math.ceil(batch / 2 ** len(PAUSES)) if narrow else batch)


def _ask(optuna: Any, space: SearchSpace, told: list[Trial], count: int) -> list[Draw]:
    """The next trials follow from those told alone, so a search that resumes asks for the same."""
    distributions, states = space.distributions(optuna), optuna.trial.TrialState
    seed = (space.experiment.seeds[0] + len(told)) % 2**32
    sampler, random = optuna.samplers.TPESampler(seed=seed), np.random.default_rng(seed)
    with _quietly(optuna):
        study = optuna.create_study(direction="maximize", sampler=sampler)
    for trial in told:
        score = trial.rank[0]  # A refused trial counts as the worst, so that Optuna avoids it.
        outcome = {"state": states.PRUNED} if trial.state != COMPLETE else {"value": score}
        reached = {trial.pauses: score} if trial.state == PRUNED else {}
        study.add_trial(
            optuna.trial.create_trial(
                params=trial.draw,
                distributions=distributions,
                intermediate_values=reached,
                **outcome,
            )
        )
    tried, draws = {frozenset(trial.draw.items()) for trial in told}, []
    while len(draws) < count:  # A setting that comes again would only repeat its score.
        draw = study.ask(distributions).params
        while frozenset(draw.items()) in tried:
            draw = space.at_random(random)
        tried.add(frozenset(draw.items()))
        draws.append(draw)
    return draws


@contextlib.contextmanager
def _quietly(optuna: Any) -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)
