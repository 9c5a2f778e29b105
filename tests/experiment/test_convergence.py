"""What a Fokker-Planck run says of its own error."""

import warnings

import pytest
import safetensors.numpy

import cnf
from cnf.cli import main

pytestmark = pytest.mark.usefixtures("no_figures")


def config(drift, diffusion=1.0, **objective):
    """Return a run so short and slow that its flow stays a standard normal."""
    return {
        "model": {"dim": 1, "hidden": [4]},
        "objective": {"kind": "fokker_planck", "drift": drift, "diffusion": diffusion} | objective,
        "solver": {"method": "midpoint", "steps": 2},
        "train": {"steps": 2, "batch_size": 8, "learning_rate": 1e-6, "evaluation_samples": 2048},
    }


def train(config, **options):
    """Return the run, and its notices."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", cnf.Notice)
        run = cnf.train(config, "run", **options)
    return run, " ".join(str(warning.message) for warning in caught)


def test_a_run_within_its_tolerance_has_converged():
    run, notices = train(config(lambda t, x: 0.05 - x))
    solution = run.metrics["solution"]
    assert solution["converged"]
    assert "not converged" not in notices
    # The true mean is 0.05 (1 - 1/e), which makes the total variation 0.0126.
    assert 0.01 < solution["total_variation_bound"] < 0.025


def test_a_run_outside_it_says_so_and_may_resume_with_another(capsys):
    run, notices = train(config(lambda t, x: 1 - x))
    assert run.metrics["solution"]["total_variation_bound"] > 0.2
    with pytest.raises(SystemExit):
        main(["evaluate", "run"])
    for text in (notices, str(run), capsys.readouterr().out):
        assert "objective.tolerance is 0.05" in text
    particles = safetensors.numpy.load_file("run/data.safetensors")["particles"]
    assert particles[[0, -1]].mean((1, 2)) == pytest.approx([0, 0.632], abs=0.08)

    longer = config(lambda t, x: 1 - x, tolerance=0.9)
    longer["train"]["steps"] = 3
    assert train(longer, resume=True)[0].metrics["solution"]["converged"]


def test_a_stationary_run_that_has_not_mixed_has_not_converged():
    run, notices = train(config(lambda t, x: x - x**3, 0.01, stationary=True))
    solution = run.metrics["solution"]
    assert (solution["mixed"], solution["converged"], solution["kl_bound"]) == (False, False, None)
    assert f"not mixed over a span of {solution['mixing_span']:.3g}" in notices
