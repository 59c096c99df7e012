"""Which values of a model's tensor this rank holds, and the memory that holds them."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from .._arrays import empty_torch
from .._errors import UnsupportedError

Runs = list[range]  # the indices held of one dimension, in local order


class Part(NamedTuple):
    """A box of the whole tensor, and the view of local memory that it fills."""

    box: tuple[range, ...]
    view: torch.Tensor
    is_flat: bool = False

    def pieces(self, limit: int) -> Iterator["Part"]:
        """The same values, in parts of at most `limit` bytes."""
        if self.view.nbytes <= limit:
            yield self
            return
        dim = next(dim for dim, run in enumerate(self.box) if len(run) > 1)
        step = max(1, limit * len(self.box[dim]) // self.view.nbytes)
        for at in range(0, len(self.box[dim]), step):
            run = self.box[dim][at : at + step]
            box = (*self.box[:dim], run, *self.box[dim + 1 :])
            yield from Part(box, self.view.narrow(dim, at, len(run)), self.is_flat).pieces(limit)


def is_zero3(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "ds_tensor")


def _is_chunked(tensor: torch.Tensor) -> bool:
    """Whether it stands in for a parameter in Gemini's chunks, and lists its own parts."""
    return hasattr(tensor, "held_parts")


def is_sharded(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor) or is_zero3(tensor) or _is_chunked(tensor)


def uses_ddp(model: torch.nn.Module) -> bool:
    return any(isinstance(it, torch.nn.parallel.DistributedDataParallel) for it in model.modules())


def whole_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(tensor.ds_shape if is_zero3(tensor) else tensor.shape)


def local(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, DTensor):
        return tensor._local_tensor.detach()
    return (tensor.ds_tensor if is_zero3(tensor) else tensor).detach()


def parts(name: str, tensor: torch.Tensor) -> list[Part]:
    """Works on the meta device too. Refuses a way of sharding that it cannot fill."""
    if is_zero3(tensor):
        found = _zero3_parts(name, tensor)
    elif isinstance(tensor, DTensor):
        found = _dtensor_parts(name, tensor)
    elif _is_chunked(tensor):
        found = tensor.held_parts
    elif type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        found = [Part(tuple(map(range, tensor.shape)), local(tensor))]
    else:
        raise UnsupportedError(f"{name}: cannot fill a {type(tensor).__name__}")
    found = [part for part in found if all(part.box)]
    if not all(part.view.untyped_storage().nbytes() for part in found):
        raise UnsupportedError(f"{name}: cannot fill a tensor whose memory has been freed")
    return found


def _zero3_partitions(tensor: torch.Tensor) -> Iterator[tuple[range, torch.Tensor]]:
    """The flat ranges that this rank holds, each with its padded memory. hpZ keeps a second
    partition, over a smaller group, and gathers from that one."""
    partitions = [(tensor.ds_tensor, tensor.ds_process_group)]
    if tensor.ds_secondary_tensor is not None:
        partitions.append((tensor.ds_secondary_tensor, tensor.ds_zero_param_process_group))
    for memory, group in partitions:
        size, rank = memory.ds_numel, dist.get_rank(group)
        yield range(tensor.ds_numel)[rank * size : (rank + 1) * size], memory.detach()


def zero3_range(tensor: torch.Tensor) -> range:
    """Of the first partition, which is the one that the optimizer updates."""
    return next(_zero3_partitions(tensor))[0]


def refuse_if_copied(name: str, tensor: torch.Tensor) -> None:
    """For whoever fills the weights alone, which DeepSpeed's masters would then overwrite."""
    if hasattr(tensor, "_z3_optimizer"):
        raise UnsupportedError(
            f"{name}: DeepSpeed has already copied it; fill the model before deepspeed.initialize, "
            "or give materialize the engine and its `optimizer`"
        )


def _zero3_parts(name: str, tensor: torch.Tensor) -> list[Part]:
    if tensor.ds_tensor.final_location is not None or hasattr(tensor.ds_tensor, "ds_quant_scale"):
        raise UnsupportedError(f"{name}: cannot fill a partition that is on NVMe or quantized")
    found = [
        Part((held,), memory[: len(held)], is_flat=True)
        for held, memory in _zero3_partitions(tensor)
    ]
    if tensor.numel():  # it is gathered just now
        found.append(Part(tuple(map(range, tensor.shape)), tensor.detach()))
    return found


def zero_padding(tensor: torch.Tensor) -> None:
    if is_zero3(tensor):
        for held, memory in _zero3_partitions(tensor):
            memory[len(held) :].zero_()


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """As torch.chunk divides."""
    size = -(-sum(map(len, runs)) // count)
    begin, taken = index * size, []
    for run in runs:
        taken.append(run[max(begin, 0) : max(begin + size, 0)])
        begin -= len(run)
    return [run for run in taken if run]


def _held(length: int, splits: list[tuple[Any, int, int]]) -> Runs:
    """Applies each placement, with the size of its mesh axis and this rank's index on it."""
    runs, deferred = [range(length)], []
    for at, (placement, count, index) in enumerate(splits):
        sections = int(getattr(placement, "split_factor", 1))
        if sections > 1 and sections == math.prod(later for _, later, _ in splits[at + 1 :]):
            deferred.append((count, index))  # FSDP divides what tensor parallelism left
        else:
            each = (_chunk(runs, sections, section) for section in range(sections))
            runs = [run for section in each for run in _chunk(section, count, index)]
    for count, index in reversed(deferred):
        runs = _chunk(runs, count, index)
    return runs


def _dtensor_parts(name: str, tensor: DTensor) -> list[Part]:
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return []
    splits: list[list[tuple[Any, int, int]]] = [[] for _ in tensor.shape]
    for split in zip(tensor.placements, tensor.device_mesh.shape, coordinate, strict=True):
        if isinstance(split[0], (Shard, _StridedShard)):
            splits[split[0].dim].append(split)
        elif not isinstance(split[0], Replicate):
            raise UnsupportedError(f"{name}: cannot fill the placement {split[0]}")
    held = [_held(*pair) for pair in zip(tensor.shape, splits, strict=True)]

    memory, shape = local(tensor), [sum(map(len, runs)) for runs in held]
    if shape != list(memory.shape) and (memory.numel() or all(shape)):
        raise UnsupportedError(
            f"{name}: {tensor.placements} gives this rank {shape}, but it has {list(memory.shape)}"
        )
    found = [Part((), memory)] if all(shape) else []
    for dim, runs in enumerate(held):
        starts = list(itertools.accumulate(map(len, runs), initial=0))
        found = [
            Part((*part.box, run), part.view.narrow(dim, start, len(run)))
            for part in found
            for run, start in zip(runs, starts, strict=False)
        ]
    return found


def allocate(tensor: torch.Tensor, device: torch.device) -> None:
    """Gives memory to a meta tensor. It stays the same object, so that ties survive."""
    shape = local(tensor).shape
    if device.type == "cpu":
        fresh = empty_torch(shape, tensor.dtype)
    else:
        fresh = torch.empty(shape, dtype=tensor.dtype, device=device)
    if isinstance(tensor, DTensor):
        fresh = DTensor(fresh, tensor._spec, requires_grad=False).requires_grad_(
            tensor.requires_grad
        )
    else:
        fresh = torch.Tensor._make_subclass(type(tensor), fresh, tensor.requires_grad)
    vars(fresh).update(vars(tensor))
    torch.utils.swap_tensors(tensor, fresh)
