"""The least versions of torch and transformers whose models `materialize` fills correctly."""

import re
import sys
from types import ModuleType

import torch

from ._errors import UnsupportedError

_LEAST_TORCH = (2, 5)


def _release(package: ModuleType) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", package.__version__)[:2]))


def _require(package: ModuleType, least: tuple[int, int], because: str) -> None:
    if _release(package) < least:
        name, version = package.__name__, "{}.{}".format(*least)
        raise UnsupportedError(
            f"materialize needs {name} {version} or later, {because}, but this is "
            f"{package.__version__}; run: pip install '{name}>={version}'"
        )


def has_usable_torch() -> bool:
    return _release(torch) >= _LEAST_TORCH


def check_torch() -> None:
    _require(torch, _LEAST_TORCH, "for its DTensor")


def check_transformers(model: torch.nn.Module) -> None:
    """A model that is not built on transformers may have any version beside it."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling and any(isinstance(it, modeling.PreTrainedModel) for it in model.modules()):
        because = "to learn a model's rotary frequencies, ties and renamings"
        _require(sys.modules["transformers"], (5, 1), because)
