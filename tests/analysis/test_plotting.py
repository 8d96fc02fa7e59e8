import numpy as np
import pytest
import scipy.stats
from helpers import quiet, random_policy
from PIL import Image

import jaxrl_course as rl


def test_curves_draw_the_median_over_seeds():
    result = quiet(
        rl.QLearning(),
        "GridWorld-v0",
        2000,
        5,
        log_points=4,
        sweep={"gamma": [0.5, 0.9], "epsilon": [0.1, 0.5]},
    )
    (line, *others) = result.plot().axes[0].lines
    assert len(others) == 3
    np.testing.assert_allclose(
        line.get_ydata(),
        np.median(result.curves["episode_return"][:20].to_numpy().reshape(5, 4), 0),
    )
    np.testing.assert_allclose(
        rl.plotting.sweep_heatmap(result).axes[0].images[0].get_array().ravel(),
        result.summary()["iqm"],
    )
    assert rl.plotting.performance_profiles(result).axes[0].lines[0].get_ydata()[
        [0, -1]
    ].tolist() == [1, 0]
    assert [ax.get_ylabel() for ax in rl.plotting.diagnostics(result).axes] == [
        "episode return",
        "episode length",
        "td error",
    ]
    with pytest.raises(ValueError, match="Nearest: td_error"):
        result.plot("td_eror")


def test_the_gridworld_picture_shows_exact_values():
    assert "S 6.4" in [
        text.get_text() for text in rl.plotting.gridworld(rl.make("GridWorld-v0")).axes[0].texts
    ]


@pytest.mark.parametrize(
    "name",
    ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCarContinuous-v0", "Breakout-MinAtar"],
)
def test_an_episode_becomes_a_moving_gif(name, tmp_path):
    task = rl.StackObservations(rl.make(name, max_steps_in_episode=30), 2)
    rl.plotting.render(random_policy(task), task, tmp_path / "a.gif")
    assert Image.open(tmp_path / "a.gif").n_frames > 1


def test_a_hundred_settings_stay_readable():
    sweep = {"epsilon": [0.1 * i for i in range(1, 11)], "gamma": np.linspace(0.1, 1, 10).tolist()}
    result = quiet(rl.QLearning(), "GridWorld-v0", 300, 1, log_points=4, sweep=sweep)
    for figure in (result.plot(), rl.plotting.performance_profiles(result)):
        figure.canvas.draw()
        (ax,) = figure.axes
        labels = [text.get_text() for text in ax.get_legend().texts]
        assert (len(ax.lines), len(labels)) == (100, 6)
        assert "95 others" in labels
        assert ", ".join(f"{k}={x:.1f}" for k, x in result.best().items()) in labels
        assert np.prod(ax.get_legend().get_window_extent().size / ax.bbox.size) < 0.2
    ticks = rl.plotting.sweep_heatmap(result).axes[0].get_yticklabels()
    assert ticks[2].get_text() == "0.3"
    few = quiet(rl.QLearning(), "GridWorld-v0", 300, 1, log_points=4, sweep={"gamma": [0.1 + 0.2]})
    assert few.plot().axes[0].get_legend().texts[0].get_text() == "gamma=0.3"


def test_results_may_come_alone_or_in_a_list():
    result = quiet(rl.QLearning(), "GridWorld-v0", 2000, 3, log_points=4)
    assert rl.compare([result, result])["name"].tolist() == ["QLearning", "QLearning 2"]
    assert rl.compare(result)["iqm"].item() == pytest.approx(result.returns.mean())
    assert "Too few seeds" in repr(result)
    ax = rl.plotting.learning_curves([result], average="mean").axes[0]
    first = result.curves.groupby("step")["episode_return"].apply(list).iloc[0]
    corners = ax.collections[0].get_paths()[0].vertices
    band = corners[corners[:, 0] == corners[:, 0].min(), 1]
    students = scipy.stats.ttest_1samp(first, 0).confidence_interval()
    assert (band.min(), band.max()) == pytest.approx(students, rel=1e-4)
    for show in (rl.compare, rl.plotting.learning_curves, rl.plotting.sweep_heatmap):
        with pytest.raises(ValueError, match="Expected a Result"):
            show([result.returns])


def test_scores_with_no_evaluation_name_the_cause():
    result = quiet(rl.QLearning(), "GridWorld-v0", 300, 1, eval_episodes=0, sweep={"gamma": [0.5]})
    for show in (rl.compare, rl.plotting.sweep_heatmap, rl.plotting.performance_profiles):
        with pytest.raises(ValueError, match=r"no evaluation\. Train with eval_episodes"):
            show(result)
