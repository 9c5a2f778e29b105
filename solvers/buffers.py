"""Protecting a step's stages from an `f` that returns the same memory every time."""

from torch import Tensor, UntypedStorage, strided

from solvers.host import can_read, is_capturing
from solvers.state import State


class BufferGuard:
    """Copies the first derivative, and all the others if the second shows the same memory."""

    def __init__(self) -> None:
        self.needed = True
        self._reused = False
        # Holding the memory keeps the allocator from handing it out again.
        self._first: list[UntypedStorage] | None = None

    def __call__(self, derivative: State) -> State:
        if not self._reused:
            storages = [part.untyped_storage() for part in derivative if _has_memory(part)]
            if self._first is None:
                self._first, self.needed = storages, bool(storages)
            else:
                known = {storage.data_ptr() for storage in self._first if storage.nbytes()}
                self.needed = self._reused = any(s.data_ptr() in known for s in storages)
                self._first = None
        return tuple(part.clone() for part in derivative) if self.needed else derivative


def _has_memory(x: Tensor) -> bool:
    return (can_read(x) or is_capturing(x.device)) and type(x) is Tensor and x.layout == strided
