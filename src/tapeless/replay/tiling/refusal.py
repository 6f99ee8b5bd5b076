"""Why a step is not tiled."""


class Refusal(Exception):
    """In words that follow the step's name."""


class Interaction(Refusal):
    def __init__(self, operator: object) -> None:
        super().__init__(f"lets its samples interact, with {operator}")


class Failure(Refusal):
    def __init__(self, error: Exception) -> None:
        super().__init__(f"fails on a tile of fake tensors, with {error!r}")


class Divergence(Refusal):
    """The step does not do to a tile what it does to the whole batch."""

    def __init__(self, function: object) -> None:
        super().__init__(
            f"treats samples by their number or their place in the batch, with {function}"
        )
