"""The errors that Truestep raises on purpose. Each message names its cause."""

import difflib
from collections.abc import Iterable


class TruestepError(Exception):
    """Something the user can fix. The command prints it without a traceback."""


class SetupError(TruestepError, ValueError):
    """A setting, file, environment or component cannot be used as given."""


class AuditError(TruestepError, RuntimeError):
    """Something would have failed to train, silently."""


class NonFiniteGradientError(TruestepError, FloatingPointError):
    """Too many updates in a row had a NaN or infinite gradient."""


class EnvError(TruestepError, RuntimeError):
    """An environment raised, or returned something that cannot be learnt from."""


class CheckpointError(TruestepError, RuntimeError):
    """A checkpoint cannot be written or read."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("the run was saved and can be resumed")
        self.signal_number = signal_number


def suggest(name: str, valid: Iterable[str]) -> str:
    """The end of a message that offers the nearest valid name, if one is near."""
    nearest = difflib.get_close_matches(name, list(valid), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def missing_extra(feature: str, extra: str) -> SetupError:
    return SetupError(
        f"{feature} needs the {extra!r} extra: run pip install '.[{extra}]' in a clone of Truestep"
    )
