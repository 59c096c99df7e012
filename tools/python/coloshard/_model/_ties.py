"""The ties that a transformers model declares, which `to_empty` and sharding can undo."""

import torch
from torch import nn

from .._library import log
from ._shares import is_sharded, uses_ddp


def outermost(model: nn.Module) -> tuple[str, nn.Module] | None:
    """The outermost transformers model in it, and the prefix of that model's names."""
    found = (it for it in model.named_modules() if hasattr(it[1], "base_model_prefix"))
    return next(((f"{path}." if path else "", module) for path, module in found), None)


def declared_ties(model: nn.Module) -> dict[str, str]:
    """From each alias to the name that it is tied to."""
    prefix, module = outermost(model) or ("", None)
    pairs = getattr(module, "all_tied_weights_keys", {}).items()
    return {prefix + alias: prefix + name for alias, name in pairs}


def _are_interchangeable(first: torch.Tensor, second: torch.Tensor) -> bool:
    if is_sharded(first) or is_sharded(second):
        return False
    traits = {(it.dtype, it.device, it.requires_grad) for it in (first, second)}
    return len(traits) == 1 and torch.equal(first, second)


def restore(model: nn.Module) -> None:
    """Ties the equal parameters of a filled model again, or warns of those that stay apart."""
    # DistributedDataParallel waits for a gradient of each parameter that it has seen.
    may_replace = not uses_ddp(model)
    for alias, name in declared_ties(model).items():
        try:
            copy, original = model.get_parameter(alias), model.get_parameter(name)
        except AttributeError:  # the user has replaced or removed that module
            continue
        if copy is original:
            continue
        if may_replace and _are_interchangeable(copy, original):
            copy_owner = next(it for it in model.modules() if copy in {*it.parameters(False)})
            setattr(copy_owner, alias.rpartition(".")[2], original)
        else:
            log.warning("the config ties %s to %s, but they will be trained apart", alias, name)
