"""The processes that train one model together, as `accelerate launch` starts them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from agl_env.errors import import_extra


@dataclass(frozen=True)
class ProcessGroup:
    """By default a single process. Each rank draws its own batches; only rank 0 writes files."""

    accelerator: Any = None

    @classmethod
    def join(cls, device: torch.device) -> tuple[Self, torch.device]:
        """Return the group that this process was launched in, and this rank's device."""
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return cls(), device
        accelerator = import_extra("accelerate", "accelerate").Accelerator(cpu=device.type == "cpu")
        return cls(accelerator), device if device.type == "cpu" else accelerator.device

    @property
    def rank(self) -> int:
        return self.accelerator.process_index if self.accelerator else 0

    @property
    def size(self) -> int:
        return self.accelerator.num_processes if self.accelerator else 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def broadcast_value[T](self, value: T) -> T:
        """Broadcast `value` from rank 0; block until it is received."""
        if not self.accelerator:
            return value
        return import_extra("accelerate.utils", "accelerate").broadcast_object_list([value])[0]

    def average_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """Replace each gradient by its mean over the ranks. A missing gradient counts as zero."""
        if not self.accelerator:
            return
        trained = [p for p in parameters if p.requires_grad]
        local = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained]
        means = self.accelerator.reduce(torch.cat(local), "mean").split([len(g) for g in local])
        for parameter, mean in zip(trained, means, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(mean.view(parameter.shape))

    def close(self) -> None:
        """Destroy the process group."""
        if self.accelerator:
            self.accelerator.end_training()
