"""The device that a qualifying run is on, and where its files go."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

import foretune
from foretune.kernels.backends import require_backend
from foretune.kernels.backends.base import Backend
from foretune.kernels.config import DeviceModel


@dataclass(frozen=True)
class Place:
    """`imported` are the files of the modules that define the user's own ops."""

    device: torch.device
    folder: Path
    imported: Sequence[Path] = ()

    @property
    def backend(self) -> Backend:
        return require_backend(self.device)

    @cached_property
    def model(self) -> DeviceModel:
        return self.backend.identify(self.device)

    @property
    def is_gpu(self) -> bool:
        return self.model.backend != "cpu"

    @property
    def is_rehearsal(self) -> bool:
        """Whether a stand-in plays the GPU, on the host's memory."""
        return self.is_gpu and self.device.type == "cpu"

    @property
    def data_folder(self) -> Path:
        """For the files that programs read. A rehearsal's lie apart, so that none is taken for the real device's."""
        return self.folder / "rehearsal" if self.is_rehearsal else self.folder

    @property
    def config_file(self) -> Path:
        return self.data_folder / self.model.file_name

    @cached_property
    def conditions(self) -> dict[str, Any]:
        """What must be the same for an earlier run's findings to hold."""
        sources = sorted(Path(foretune.__file__).with_name("kernels").rglob("*.py"))
        return {
            "device": asdict(self.model),
            "rehearsal": self.is_rehearsal,
            "torch": str(torch.__version__),
            "compiler": self.backend.compiler(),
            "kernels": digest(b"".join(map(Path.read_bytes, (*sources, *self.imported)))),
        }


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
