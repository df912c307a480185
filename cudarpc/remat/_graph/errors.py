"""The error for a budget that is too small."""

from torch import OutOfMemoryError as OutOfMemoryError

from cudarpc._base.sizes import format_size


class BudgetError(OutOfMemoryError):
    """The budget is too small for something. Nothing is lost, and later operations work.

    A budget of `needed_bytes + pinned_bytes` has room for the operation that failed, and in training is an
    estimate for the whole step.
    """

    __module__ = "cudarpc.remat"

    needed_bytes: int
    """What the operation must have in memory at once, or the most that its training step will add."""
    pinned_bytes: int
    """What else was in memory and could not be evicted."""
    budget: int


def budget_error(
    problem: str, *, needed: int, pinned: int, budget: int, step: tuple[int, int] = (0, 0)
) -> BudgetError:
    """`step` is what the whole training step will need, and how much of that is for a new optimizer."""
    step_bytes, state_bytes = step
    enough = max(needed + pinned, step_bytes)
    advice = f"{format_size(enough)} ({enough} bytes) "
    if step_bytes:
        advice += "should be enough for the whole training step"
        if state_bytes:
            advice += f", with {format_size(state_bytes)} for the state of an optimizer such as AdamW"
        advice += ". remat.profile() measures what a step needs, and remat.set_budget() sets the budget."
    else:
        advice += "would be enough for it. See remat.set_budget()."
    error = BudgetError(
        f"{problem}: that needs {format_size(needed)} at once, and another {format_size(pinned)} "
        f"(parameters, gradients, inputs, pinned tensors) cannot be evicted. The budget is "
        f"{format_size(budget)}; {advice}"
    )
    error.needed_bytes, error.pinned_bytes, error.budget = enough - pinned, pinned, budget
    return error
