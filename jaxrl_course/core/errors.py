"""A user's mistake, kept apart from a bug of ours."""


class InputError(ValueError):
    """Bad input, with a message that names the cause. The command line shows it as one line."""


class UnknownKeyword(InputError, TypeError):
    """A class was given a keyword that is none of its settings."""


class SimulatorError(RuntimeError):
    """An environment on the host raised an exception, or its worker died."""

    run: int | None = None  # the run that it belongs to, if that is known


class SimulatorHang(SimulatorError):
    """An environment on the host did not return in time."""


class UnfitSimulator(SimulatorError, InputError):
    """An environment on the host broke its own spaces, or cannot be used as it was given."""


def one_line(error: BaseException) -> str:
    """Its type and first line, to be quoted in a message of ours."""
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
