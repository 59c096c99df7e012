"""Read any checkpoint lazily, and load each rank's share of it straight into a PyTorch model."""

from typing import TYPE_CHECKING

from ._checkpoint import Checkpoint, Tensor, open
from ._errors import (
    DamagedError,
    DoesNotFitError,
    Error,
    InvalidError,
    MismatchError,
    RankError,
    Result,
    StorageError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from ._materialize import materialize
else:

    def __getattr__(name: str) -> object:
        """Imports torch only for those who need it."""
        if name != "materialize":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _versions

        _versions.check_torch()
        from ._materialize import materialize

        return materialize


__all__ = [
    "Checkpoint",
    "DamagedError",
    "DoesNotFitError",
    "Error",
    "InvalidError",
    "MismatchError",
    "RankError",
    "Result",
    "StorageError",
    "Tensor",
    "UnsupportedError",
    "materialize",
    "open",
]
