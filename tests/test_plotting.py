import numpy as np
import pytest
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
