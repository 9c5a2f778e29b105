import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch

import cnf
from cnf.flow.warp_fit import _loss_and_gradient
from tests.flows import FIXED, zero_field
from tests.oracle import assert_close


def fitted(data, **options):
    transform = cnf.ColumnTransform.fit(torch.as_tensor(data), whiten=True, warp=True, **options)
    return cnf.CNF(zero_field, data.shape[1], transform=transform, solver=FIXED)


def mean_log_prob(flow, data):
    return float(flow.log_prob(torch.as_tensor(data)).mean())


def test_one_warped_column_is_johnsons_distribution_and_recovers_it():
    truth = scipy.stats.johnsonsu(-1.5, 1.2, loc=40, scale=3)
    flow = fitted(truth.rvs((6000, 1), random_state=0))
    t, x = flow.transform, np.linspace(20, 120, 11)
    spread = float(t.scale * t.mixing[0])
    own = scipy.stats.johnsonsu(-float(t.shift) / spread, 1 / spread, float(t.knee), float(t.width))
    assert_close(flow.log_prob(torch.tensor(x)[:, None]), own.logpdf(x))
    fresh = truth.rvs((4000, 1), random_state=1)
    assert mean_log_prob(flow, fresh) == pytest.approx(truth.logpdf(fresh).mean(), abs=0.005)


@pytest.mark.parametrize("joint", [False, True])
def test_the_fits_gradient_matches_finite_differences(joint):
    rng = np.random.default_rng(0)
    x, warp = np.exp(rng.normal(size=(50, 3)) @ rng.normal(size=(3, 3))), rng.normal(size=6)
    expected = scipy.optimize.approx_fprime(warp, lambda w: _loss_and_gradient(w, x, joint)[0])
    assert _loss_and_gradient(warp, x, joint)[1] == pytest.approx(expected, abs=1e-5)


def test_a_close_linear_relation_between_skewed_columns_is_not_bent():
    rng = np.random.default_rng(0)
    parts = rng.lognormal(0, 0.6, (2000, 2))
    data = np.column_stack([parts, parts.sum(1) + rng.normal(0, 1e-3, 2000)])
    seen, unseen = np.split(data, 2)
    gaussian = scipy.stats.multivariate_normal(seen.mean(0), np.cov(seen.T))
    assert mean_log_prob(fitted(seen), unseen) > gaussian.logpdf(unseen).mean() - 0.02


def test_fewer_rows_than_columns_are_not_overfitted():
    rng = np.random.default_rng(0)
    seen, unseen = rng.normal(size=(40, 60)), rng.normal(size=(500, 60))
    truth = scipy.stats.norm.logpdf(unseen).sum(1).mean()
    assert mean_log_prob(fitted(seen), unseen) > truth - 0.1 * 60


def test_awkward_columns_keep_a_finite_density_and_an_inverse():
    rng = np.random.default_rng(0)
    normal = rng.normal(size=5000)
    rare = np.arange(5000) == 7
    awkward = [normal, 2 * normal, normal > 1, rare, normal.clip(1), rng.standard_cauchy(5000)]
    data = torch.tensor(np.column_stack(awkward))
    flow = fitted(data)
    assert flow.derivatives(data[:50]).log_prob_laplacian.isfinite().all()
    assert torch.allclose(flow.transform(flow.transform.inv(data)), data, atol=1e-7)


def test_the_warp_reaches_far_outside_the_data_in_float32():
    data = np.random.default_rng(0).lognormal(size=(500, 2))
    far = torch.tensor([[-1e4, 1.0], [1e4, 1e8], [0.0, 0.0]], dtype=torch.float64)
    expected, found = fitted(data).derivatives(far), fitted(data).float().derivatives(far.float())
    for name in ("log_prob", "score", "log_prob_laplacian"):
        assert torch.allclose(getattr(found, name).double(), getattr(expected, name), rtol=1e-3)


def test_only_a_warped_transform_has_the_warp_in_its_state():
    plain, warped = (set(cnf.ColumnTransform(2, warp=warp).state_dict()) for warp in (False, True))
    assert plain == {"lower", "upper", "shift", "scale"}
    assert warped == plain | {"knee", "width"}
