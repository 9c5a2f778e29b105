import numpy as np
import pytest

from cnf.data.toys import TOYS


def draw(name):
    return TOYS[name](20_000, np.random.default_rng(0))


@pytest.mark.parametrize("name", TOYS)
def test_a_toy_is_centred_and_repeatable(name):
    assert draw(name).shape == (20_000, 2)
    assert np.array_equal(draw(name), draw(name))
    assert np.abs(draw(name).mean(0)).max() < 0.04


def test_the_checkerboard_fills_the_dark_squares_evenly():
    counts, *_ = np.histogram2d(*draw("checkerboard").T, bins=4, range=[[-2, 2]] * 2)
    assert np.allclose(counts / 20_000, np.tile(np.eye(2), (2, 2)) / 8, atol=0.01)


def test_the_eight_gaussians_weigh_the_same():
    x, y = draw("eight_gaussians").T
    sector = np.round(np.arctan2(y, x) / (np.pi / 4)).astype(int) % 8
    assert np.allclose(np.bincount(sector) / 20_000, 1 / 8, atol=0.01)


def test_the_rings_weigh_the_same():
    assert np.mean(np.hypot(*draw("rings").T) < 1.5) == pytest.approx(0.5, abs=0.01)
