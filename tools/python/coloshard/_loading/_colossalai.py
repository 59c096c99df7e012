"""Lets `materialize` fill a model that is lazy under ColossalAI, or wrapped by its Gemini.

Neither kind of tensor behaves as torch's own do: a lazy one records whatever is done to it, and
Gemini's has no memory outside a forward pass. So while the model is filled, ordinary tensors stand
in for them. ColossalAI is never imported here.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import nn

from .._errors import UnsupportedError
from .._model._buffers import unstored
from .._model._shares import Part

# The attributes of a parameter that ShardFormer has split or padded.
_SPLIT = ("dist_layout", "shard_fn", "_padding_dim")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_with_stand_ins: set[nn.Module] = set()


def _is_a(thing: object, name: str) -> bool:
    classes = type(thing).__mro__
    return any(it.__name__ == name and it.__module__.startswith("colossalai.") for it in classes)


def _entries(model: nn.Module) -> list[tuple[nn.Module, dict[str, Any], str, torch.Tensor]]:
    return [
        (module, table, name, tensor)
        for module in model.modules()
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if tensor is not None
    ]


def _is_used_by(model: nn.Module) -> bool:
    tensors = (tensor for *_, tensor in _entries(model))
    return _is_a(model, "ModelWrapper") or any(
        _is_a(it, "LazyTensor") or _is_a(it, "ColoParameter") for it in tensors
    )


def _chunk_parts(gemini: Any, tensor: torch.Tensor) -> Iterator[Part]:
    """Gemini packs tensors end to end in chunks. A rank has a whole chunk or its own range of one,
    and may have that range both on the accelerator and on the host."""
    chunk = gemini.chunk_manager.get_chunk(tensor)
    place = chunk.tensors_info[tensor]
    copies = [(chunk.cuda_shard, chunk.shard_begin), (chunk.cpu_shard, chunk.shard_begin)]
    for memory, start in [*copies, (chunk.cuda_global_chunk if chunk.is_gathered else None, 0)]:
        if memory is not None:
            begin, end = max(place.offset, start), min(place.end, start + len(memory))
            if begin < end:
                held = range(begin - place.offset, end - place.offset)
                yield Part((held,), memory[begin - start : end - start], is_flat=True)


def _chunked_stand_ins(gemini: Any) -> dict[int, torch.Tensor]:
    """Each has its master's dtype, if it has one, so as to be filled from the source's masters."""
    stand_ins = {}
    for at, working in enumerate(gemini.fp16_params):
        copies = [working, *gemini.fp32_params[at : at + 1]]
        hollow = torch.zeros((), dtype=copies[-1].dtype, device="cpu").expand(working.shape)
        stand_in = stand_ins[id(working)] = nn.Parameter(hollow)
        stand_in.held_parts = [part for it in copies for part in _chunk_parts(gemini, it)]
    return stand_ins


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    if _is_a(tensor, "LazyTensor"):
        return torch.empty(tuple(tensor.shape), dtype=tensor.dtype, device="meta")
    with torch._C.DisableTorchFunction():
        return tensor.detach()


def _adopt(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """The tensor stays the same object, which an optimizer may already hold."""
    if _is_a(tensor, "LazyTensor"):
        tensor._materialized_data = values.requires_grad_(tensor.requires_grad)
        tensor.materialize()
    elif values.dtype != tensor.dtype:
        tensor.data = values


@contextlib.contextmanager
def _standing_in(model: nn.Module) -> Iterator[nn.Module]:
    """Gives the bare model, with ordinary tensors. If the block succeeds, the model's own tensors
    take over their values."""
    stand_ins: dict[int, torch.Tensor] = {}
    if _is_a(model, "GeminiDDP"):
        stand_ins, model = _chunked_stand_ins(model), model.module
    elif _is_a(model, "ModelWrapper"):
        raise UnsupportedError(
            f"cannot fill a {type(model).__name__}: of ColossalAI's plugins only Gemini is "
            "handled. Call materialize before booster.boost"
        )
    entries, chunked = _entries(model), set(stand_ins)
    for _, _, name, tensor in entries:
        if any(hasattr(tensor, it) for it in _SPLIT):
            raise UnsupportedError(
                f"cannot fill a {name} that ColossalAI has split for tensor parallelism. Call "
                "materialize before booster.boost"
            )
        if _is_a(tensor, "ColoParameter") and not chunked:
            raise UnsupportedError("this model is inside Gemini; pass what booster.boost returned")
    try:
        for module, table, name, tensor in entries:
            if name in unstored(module):
                table[name] = None  # ColossalAI has its values, or knows how to compute them.
            elif id(tensor) in stand_ins:
                table[name] = stand_ins[id(tensor)]
            else:
                table[name] = stand_ins[id(tensor)] = _stand_in(tensor)
        _with_stand_ins.add(model)
        yield model
    finally:
        _with_stand_ins.discard(model)
        for _, table, name, tensor in entries:
            table[name] = tensor
    for key, tensor in {id(tensor): tensor for *_, tensor in entries}.items():
        if key in stand_ins and key not in chunked:
            _adopt(tensor, stand_ins[key])
    for buffer in model.buffers():
        if _is_a(buffer, "LazyTensor"):
            buffer.materialize()
    if hasattr(model, "_pretrained"):  # Or booster.boost would load that folder over our values.
        model._pretrained = None


def is_standing_in(model: nn.Module) -> bool:
    return model in _with_stand_ins


def with_stand_ins(fill: _Function) -> _Function:
    """Lets a function that fills its first argument take ColossalAI's models too."""

    @functools.wraps(fill)
    def wrapper(model: nn.Module, *args: Any, **options: Any) -> Any:
        if not _is_used_by(model):
            return fill(model, *args, **options)
        if options.get("optimizer") is not None:
            raise UnsupportedError(
                "cannot restore the optimizer of a lazy or Gemini model; leave out optimizer="
            )
        with _standing_in(model) as bare:
            return fill(bare, *args, **options)

    return cast(_Function, wrapper)
