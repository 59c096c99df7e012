"""Finds the tensors that a 16-bit model would spoil by holding them in its own dtype."""

import re

import torch
from torch import nn

from ._arrays import dtype_of, torch_dtype
from ._checkpoint import Handle
from ._errors import UnsupportedError
from ._matching import Match
from ._shares import is_sharded


def _kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> list[str]:
    """The patterns that transformers searches for in the names of tensors."""
    lists = ["_keep_in_fp32_modules_strict"]
    if dtype == torch.float16:
        lists.append("_keep_in_fp32_modules")
    found = (getattr(module, name, None) for module in model.modules() for name in lists)
    return list({glob.replace("*", ".*") for globs in found for glob in globs or []})


def needed(
    model: nn.Module, handle: Handle, matches: list[Match]
) -> dict[torch.Tensor, torch.dtype]:
    """The tensors that need another dtype than they have: those that the model keeps in fp32, and
    the scales and packed values of quantized weights."""
    patterns = {it: _kept_in_fp32(model, it) for it in (torch.float16, torch.bfloat16)}
    has_buckets = any(isinstance(it, nn.parallel.DistributedDataParallel) for it in model.modules())
    dtypes = {}
    for name, target, stored, _ in matches:
        if target.dtype not in patterns:
            continue
        own = dtype_of(target)
        is_kept = any(re.search(it, name) for it in patterns[target.dtype])
        dtype = "F32" if is_kept else handle.cast_dtype(stored, own)
        if dtype == own:
            continue
        # FSDP2, ZeRO and DDP have laid out their buffers for the dtypes that they saw.
        if not (is_sharded(target) or (has_buckets and target.requires_grad)):
            dtypes[target] = torch_dtype(dtype)
        elif stored.dtype != own:
            raise UnsupportedError(
                f"{name} must be in {torch_dtype(dtype)}, but it has been distributed in "
                f"{target.dtype}, which would change what the model computes. Build the model in "
                "float32 and train it in mixed precision, or convert that parameter beforehand"
            )
    return dtypes
