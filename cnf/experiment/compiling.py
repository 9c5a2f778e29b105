"""Whether compiling will pay for itself within a training's budget."""

from cnf.experiment.config import Config

# Runs shorter than these end before torch.compile has paid for itself.
_FROM_STEPS, _FROM_SECONDS = 1500, 40


def compiling_pays(config: Config, *, solves: bool) -> bool:
    steps, seconds = config.train.steps, config.train.seconds
    enough_steps = steps is None or steps >= _FROM_STEPS
    return solves and enough_steps and (seconds is None or seconds >= _FROM_SECONDS)
