"""Checkpoints: a training's state on disk, such that no crash leaves it without a good copy.

A checkpoint is one safetensors file, with everything but the tensors as JSON in its header. Its
name holds a serial number and the file's checksum, so that a single rename publishes both.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from cnf.data.files import atomic_write, flush_folder
from cnf.errors import InputError, notify, option

State = dict[str, Any]
"""Tensors and what JSON can hold, in nested dicts whose keys are strings."""

_FORMAT = "1"
_NAME = re.compile(r"(\d+)-([0-9a-f]{16})\.safetensors")


class Checkpoints:
    """The newest checkpoint in a folder, and the good one before it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._last_good: Path | None = None

    def files(self) -> list[Path]:
        """Return them oldest first, leaving out whatever else the folder holds."""
        found = [path for path in self.folder.glob("*.safetensors") if _NAME.fullmatch(path.name)]
        return sorted(found, key=_serial)

    def save(self, state: State) -> None:
        content, earlier = encode(state), self.files()
        serial = _serial(earlier[-1]) + 1 if earlier else 1
        path = self.folder / f"{serial:06}-{_checksum(content)}.safetensors"
        self.folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as scratch:
            scratch.write_bytes(content)
        flush_folder(self.folder)
        kept, self._last_good = self._last_good, path
        for stale in (*earlier, *self.folder.glob(".partial-*.safetensors")):
            if stale != kept:
                stale.unlink(missing_ok=True)

    def read(self) -> bytes | None:
        """Return the newest undamaged checkpoint for `decode`, or `None` if none was written."""
        files = self.files()
        for path in reversed(files):
            content = _verified(path)
            if content is not None:
                if path != files[-1]:
                    notify(f"{files[-1]} is damaged, so the checkpoint before it was taken.")
                self._last_good = path
                return content
        if files:
            raise InputError(
                f"Every checkpoint in {self.folder} is damaged; restore them from a copy, "
                f"or start again with {option('overwrite', True)} "
                f"in place of {option('resume', True)}."
            )
        return None


def encode(state: State) -> bytes:
    """Return the content of a checkpoint's file."""
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {"$tensor": key}

    text = json.dumps(state, default=set_aside)
    return safetensors.torch.save(tensors, {"format": _FORMAT, "state": text})


def decode(content: bytes) -> State:
    # safetensors gives the metadata of files only; its header is JSON after an 8-byte length.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
    if header["format"] != _FORMAT:
        raise InputError("The checkpoint was written by a later release; upgrade cnf-toolkit.")
    tensors = safetensors.torch.load(content)

    def put_back(entry: Mapping[str, Any]) -> Any:
        # A copy is aligned as the original was, and a matrix product's rounding depends on that.
        return tensors[entry["$tensor"]].clone() if entry.keys() == {"$tensor"} else entry

    return json.loads(header["state"], object_hook=put_back)


def _serial(path: Path) -> int:
    return int(path.name.partition("-")[0])


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _verified(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    return content if path.stem.endswith(_checksum(content)) else None
