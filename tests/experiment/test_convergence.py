"""What an equation's run says of its own error."""

import math
import warnings

import pytest
import safetensors.numpy
import torch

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


def at_rest(objective, dim=1, **model):
    return config(None) | {"objective": objective, "model": {"dim": dim, "hidden": [4], **model}}


@pytest.mark.parametrize(("stiffness", "converged"), [(1.1, True), (1.5, False)])
@pytest.mark.parametrize(("dim", "unit", "zero"), [(1, 1.0, 0.0), (1, 0.01, 50.0), (9, 1.0, -7.0)])
def test_a_ground_states_verdict_ignores_units_the_zero_of_energy_and_copies(
    stiffness, converged, dim, unit, zero
):
    def potential(x):
        return zero + stiffness * x.square().sum(-1) / (8 * unit**4)

    base = {"kind": "gaussian", "scale": unit}  # which is exact for a stiffness of 1
    run, notices = train(at_rest({"kind": "ground_state", "potential": potential}, dim, base=base))
    solution = run.metrics["solution"]
    # The mean absolute deviation of a chi-squared variable over sqrt(dim) is 0.97 to 1.13.
    assert solution["energy_spread"] == pytest.approx(1.05 * (stiffness - 1), rel=0.15)
    assert solution["converged"] == converged == ("only an upper bound" not in notices)


def fitting(target, dim):
    return train(at_rest({"kind": "reverse_kl", "target": target}, dim))


def test_a_close_fit_of_a_target_has_converged_and_its_error_bar_holds():
    solution = fitting(lambda x: -(x - 0.2).square().sum(-1) / 2, 2)[0].metrics["solution"]
    assert solution["converged"]
    assert (
        abs(solution["log_z"] - math.log(2 * math.pi)) < 3 * solution["log_z_standard_error"] < 0.03
    )


def four_particles_in_double_wells(x):
    """DW-4, whose log Z is 32.889."""
    x, (i, j) = x.reshape(-1, 4, 2), torch.triu_indices(4, 4, 1)
    r = (x[:, i] - x[:, j]).norm(dim=-1) - 4
    return (4 * r**2 - 0.9 * r**4).sum(1) - x.mean(1).square().sum(1) / 2


def test_few_effective_samples_have_not_converged_and_get_no_error_bar():
    run, notices = fitting(four_particles_in_double_wells, 8)
    solution = run.metrics["solution"]
    assert solution["effective_sample_size"] < 40
    assert (solution["converged"], solution["log_z_standard_error"]) == (False, None)
    assert "no error bar" in notices
    assert "(no error bar)" in str(run)


def test_a_missed_mode_is_found_though_the_weights_are_even():
    run, notices = fitting(lambda x: torch.logaddexp(-(x**2) / 2, -((x - 8) ** 2) / 2), 1)
    solution = run.metrics["solution"]
    assert solution["effective_sample_size"] > 2000
    assert solution["unseen_share"] == pytest.approx(0.5, abs=0.2)
    assert (solution["converged"], solution["log_z_standard_error"]) == (False, None)
    assert "of the target's mass" in notices


def test_a_flow_that_is_still_improving_says_so_until_it_has_settled(quick):
    settings = quick(train={"steps": 6})
    run, notices = train(settings)
    assert "still improving when its budget ended" in notices
    assert "raise train.steps" in notices
    settings["train"]["steps"] = 150
    longer, notices = train(settings, resume=True)
    assert "still improving" not in notices
    before, after = (each.metrics["validation"]["mean_log_prob"] for each in (run, longer))
    assert after > before + 0.05


def test_a_flow_that_starts_at_its_best_is_not_improving(quick):
    settings = quick(data={"path": torch.randn(4000, 2)}, model={"transform": "warp"})
    assert "still improving" not in train(settings)[1]


def test_an_equation_is_still_improving_only_if_it_has_not_converged():
    settings = config(lambda t, x: 1 - x)
    settings["train"] |= {"learning_rate": 0.02, "steps": 6}
    assert "still improving" in train(settings)[1]
    settings["objective"]["tolerance"] = 0.9
    assert "still improving" not in train(settings, overwrite=True)[1]
