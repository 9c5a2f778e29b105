"""A task for each kind of objective. Importing a task's module enters it in `TASKS`."""

from cnf.tasks import fokker_planck, ground_state, reverse_kl, table  # noqa: F401
from cnf.tasks.base import TASKS as TASKS
