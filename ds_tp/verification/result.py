"""What a verification found."""

import math
from dataclasses import dataclass
from typing import NamedTuple

# A gradient that is zero in theory, like a key bias's, is rounding noise. Errors are relative to at least this
# fraction of the total norm, so that at the default tolerance one fp32 rounding of the norm (1e-7) passes.
_NOISE_FLOOR = 1e-3


def relative(error: float, size: float, total_norm: float = 0) -> float:
    """The error relative to `size`. NaN becomes infinity, since it would pass a comparison with the tolerance."""
    size = max(size, _NOISE_FLOOR * total_norm)
    return 0.0 if error == 0 else error / size if size > 0 and math.isfinite(error) else math.inf


class StepErrors(NamedTuple):
    """Relative errors against the reference, at one step."""

    loss: float
    grad_norm: float
    gradients: dict[str, float]  # in the model's order


@dataclass(frozen=True)
class VerifyResult:
    steps: list[StepErrors]
    tolerance: float
    rounding: float | None = None  # the reference's worst error against itself, where that was measured
    near_ties: int = 0  # targets that were left out, since they follow a near-tie in routing

    @property
    def passed(self) -> bool:
        return self.worst <= self.tolerance

    @property
    def worst(self) -> float:
        return max(max(step.loss, step.grad_norm, *step.gradients.values()) for step in self.steps)

    @property
    def first_difference(self) -> str | None:
        """The first parameter whose gradient differs, in the earliest step. Later steps inherit its error."""
        differing = (name for step in self.steps for name, error in step.gradients.items() if error > self.tolerance)
        return next(differing, None)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        worst = {
            f"gradient of {name}": max(step.gradients[name] for step in self.steps) for name in self.steps[0].gradients
        }
        worst["gradient norm"] = max(step.grad_norm for step in self.steps)
        worst["loss"] = max(step.loss for step in self.steps)
        width = max(map(len, worst))
        lines = [
            f"{name:<{width}}  {error:.1e}{'  DIFFERS' * (error > self.tolerance)}" for name, error in worst.items()
        ]
        tolerance = f"{self.tolerance:.1e}".replace(".0e", "e")
        summary = f"worst relative error {self.worst:.1e} over {len(self.steps)} steps, tolerance {tolerance}"
        if self.rounding is not None:
            summary += f" (rounding alone moves the reference by {self.rounding:.1e})"
        if self.near_ties:
            lines.append(f"{self.near_ties:,} targets follow a near-tie in routing, and were left out.")
        culprit = f" The first parameter that differs is {self.first_difference}." if self.first_difference else ""
        return "\n".join([*lines, f"{'PASSED' if self.passed else 'FAILED'}: {summary}.{culprit}"])
