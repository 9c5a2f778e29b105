"""The gradient of a mean over a flow's samples, by the score-function rule."""

from torch import Tensor


def pulls(costs: Tensor, log_prob: Tensor) -> Tensor:
    """Return zeros whose mean gradient is the covariance of the costs with log p's gradient.

    The samples must be detached. Where the costs are all equal, that gradient has no variance.
    """
    centred = (costs - costs.mean()).detach() * (len(costs) / (len(costs) - 1))
    return centred * (log_prob - log_prob.detach())
