"""What the package raises and warns about."""


class InputError(ValueError):
    """The data, a file or a parameter cannot be used. The message names the cause."""


class ConvergenceWarning(UserWarning):
    """EM stopped at `max_iter` while its objective was still rising, or NUTS did not mix."""


class EstimateWarning(UserWarning):
    """Some log ratios could not be certified. `Constellation.evidence` says how good they are."""


class NothingLearnedWarning(UserWarning):
    """Held-out images did not score clearly above chance, or no motif stood out of the points."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)
