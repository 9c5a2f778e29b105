import io

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from cnf.plots import overview
from cnf.plots.curves import training_curves
from cnf.plots.maps import Grid, density_map, signed_map
from cnf.plots.points import histogram

GRID = Grid(((0, 4), (10, 12)), 4)


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_map_puts_each_value_at_its_own_point(ax):
    x, y = GRID.points.T
    image = density_map(GRID, 100 * x + y, ["mass", "price"], ax=ax)
    assert (image.origin, tuple(image.get_extent())) == ("lower", (0, 4, 10, 12))
    assert image.get_array()[0, 3] == 100 * 3.5 + 10.25  # bottom right
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("mass", "price")


@pytest.mark.parametrize("values", [np.arange(16.0) - 2, np.zeros(16), np.full(16, np.nan)])
def test_a_signed_scale_is_centred_on_zero(ax, values):
    low, high = signed_map(GRID, values, ax=ax).get_clim()
    assert -low == high > 0


def test_a_histogram_counts_the_values_beyond_its_limits(ax):
    heights, edges, _ = histogram(np.linspace(0, 2, 400), (0, 1), ax=ax).get_data()
    assert heights @ np.diff(edges) == pytest.approx(0.5)


def test_the_training_curve_rings_the_best_validation(ax):
    history = pd.DataFrame(
        {"step": [0, 5, 9], "training_loss": [None, 2, 1], "validation_loss": [np.nan, 1.5, 1.7]}
    )
    assert training_curves(history, ax=ax)[-1].get_xydata().tolist() == [[5, 1.5]]


def test_figures_take_any_column_name_and_leave_matplotlib_as_it_was():
    before = matplotlib.rcParams.copy()
    data = np.random.default_rng(0).normal(size=(50, 2))
    figure = overview.plane(data, data, GRID, np.ones(16), np.ones(16), ["$_$", r"$\x$"], "$^$")
    figure.savefig(io.BytesIO(), dpi=20)
    assert figure.axes[0].get_xlabel() == "$_$"
    assert dict.items(matplotlib.rcParams) == dict.items(before)
    assert figure.canvas.manager is None


def test_a_pair_plot_of_many_columns_says_that_it_shows_only_some():
    data = np.random.default_rng(0).normal(size=(30, 7))
    figure = overview.pairs(data, data + 1, list("abcdefg"))
    assert "first 6 of 7" in figure.get_suptitle()
    below, above = figure.axes[6], figure.axes[1]
    assert np.array_equal(below.collections[0].get_offsets(), data[:, [0, 1]])
    assert np.array_equal(above.collections[0].get_offsets(), data[:, [1, 0]] + 1)
