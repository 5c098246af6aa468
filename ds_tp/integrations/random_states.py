"""The generators that a script draws from, as a value that one rank can send to the others."""

import random
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor


class RandomStates(NamedTuple):
    python: Any
    numpy: Any
    host: Tensor
    device: Tensor | None

    @classmethod
    def now(cls, device: torch.device) -> Self:
        on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), on_device)

    def restore(self, device: torch.device) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.host)
        if self.device is not None:
            torch.cuda.set_rng_state(self.device, device)
