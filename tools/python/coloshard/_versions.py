"""The least versions of torch and transformers whose models `materialize` fills correctly."""

import re
import sys
from types import ModuleType

import torch

from ._errors import UnsupportedError


def _require(package: ModuleType, least: tuple[int, int], because: str) -> None:
    major, minor = map(int, re.findall(r"\d+", package.__version__)[:2])
    if (major, minor) < least:
        name, version = package.__name__, "{}.{}".format(*least)
        raise UnsupportedError(
            f"materialize needs {name} {version} or later, {because}, but this is "
            f"{package.__version__}; run: pip install '{name}>={version}'"
        )


def check_torch() -> None:
    _require(torch, (2, 5), "for its DTensor")


def check_transformers(model: torch.nn.Module) -> None:
    """A model that is not built on transformers may have any version beside it."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling and any(isinstance(it, modeling.PreTrainedModel) for it in model.modules()):
        because = "to learn a model's rotary frequencies, ties and renamings"
        _require(sys.modules["transformers"], (5, 1), because)
