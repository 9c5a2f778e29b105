"""Joining the other processes of a `torchrun` job, and keeping in step with them."""

import atexit
import os
import tempfile
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from cnf.errors import InputError, TrainingError, notify
from cnf.experiment import folder as layout
from cnf.experiment import roll_call
from cnf.experiment.building import find_device
from cnf.experiment.run import Run
from cnf.objectives.distributed import SINGLE_PROCESS, ProcessGroup

_Result = TypeVar("_Result")
_Parcel = tuple[Path, dict[str, Any], dict[str, bytes]]

# The others wait while the leader scores a large table. torchrun notices a dead process itself.
_PATIENCE = timedelta(hours=2)
_NEEDED_TO_OPEN = (layout.MANIFEST, layout.WEIGHTS, layout.CONFIG, layout.METRICS, layout.LOG)


def join(device_name: str, request: str | None = None) -> tuple[ProcessGroup, torch.device]:
    """Return the team that this process is in, and its own device.

    A process group that the user has started is used as it is. With a `request`, the process goes
    alone unless all the others make the same one.
    """
    device = find_device(device_name)
    started = distributed.is_available() and distributed.is_initialized()
    launched = {"RANK", "MASTER_ADDR"} <= os.environ.keys() and os.getenv("WORLD_SIZE", "1") != "1"
    if not (started or launched):
        return SINGLE_PROCESS, device
    if request is not None and not roll_call.all_answer(request):
        notify(
            f"Not every process asked for this training within {roll_call.SECONDS:.0f} s, so this "
            "one trains alone; to share it, give all the same config and folder, and call "
            "torch.distributed.barrier() first."
        )
        return SINGLE_PROCESS, device
    if device.type == "cuda":
        if device.index is None:
            device = find_device(f"cuda:{os.getenv('LOCAL_RANK', torch.cuda.current_device())}")
        torch.cuda.set_device(device)
    if not started:
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE
        )
        atexit.register(_leave)  # and not sooner, since a script may train again
    return ProcessGroup(distributed.get_rank(), distributed.get_world_size()), device


def from_leader(team: ProcessGroup, decide: Callable[[], _Result]) -> _Result:
    """Call `decide` in the first process alone, and give all of them its result or its failure."""
    if team.size == 1:
        return decide()
    outcome: list[Any] = [None, None]
    failure: BaseException | None = None
    if team.leads:
        try:
            outcome[0] = decide()
        except (InputError, TrainingError, OSError, KeyboardInterrupt) as error:
            failure = outcome[1] = error
        except Exception as error:  # which may not survive pickling
            failure, outcome[1] = error, TrainingError(f"Process 0 failed with {error!r}.")
    distributed.broadcast_object_list(outcome, src=0)
    if outcome[1] is not None:
        raise failure or outcome[1]
    return outcome[0]


def add_up(team: ProcessGroup, tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the processes, in one message."""
    if team.size > 1:
        _in_one_message(tensors, distributed.all_reduce)


def copy_from_leader(team: ProcessGroup, tensors: Sequence[Tensor]) -> None:
    if team.size > 1:
        _in_one_message(tensors, lambda flat: distributed.broadcast(flat, src=0))


def agree(team: ProcessGroup, spent: float, stop: bool, device: torch.device) -> tuple[float, bool]:
    """Return the share of the budget by the leader's clock, and whether anyone must stop."""
    if team.size == 1:
        return spent, stop
    votes = torch.tensor([spent if team.leads else 0.0, stop], dtype=torch.float64, device=device)
    distributed.all_reduce(votes)
    spent, stops = votes.tolist()
    return spent, stops > 0


def send_run(team: ProcessGroup, conclude: Callable[[], Run]) -> Run:
    """Make the run, and give the other processes its files, since they may not see the folder."""
    made: list[Run] = []

    def pack() -> _Parcel | None:
        made.append(run := conclude())
        if team.size == 1:
            return None
        files = {name: (run.folder / name).read_bytes() for name in _NEEDED_TO_OPEN}
        return run.folder, run.config, files

    from_leader(team, pack)
    return made[0]


def receive_run(team: ProcessGroup, open_run: Callable[[Path], Run]) -> Run:
    parcel: _Parcel = from_leader(team, lambda: (Path(), {}, {}))
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in parcel[2].items():
            Path(scratch, name).write_bytes(content)
        run = open_run(Path(scratch))
    run.folder, run.config = parcel[:2]
    return run


@torch.no_grad()
def _in_one_message(tensors: Sequence[Tensor], exchange: Callable[[Tensor], object]) -> None:
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    exchange(flat)
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
