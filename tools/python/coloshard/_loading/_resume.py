"""Brings back what a checkpoint has besides the weights: Adam's state, and the trainer's own."""

import ctypes
import dataclasses
import json
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import _abi
from .._checkpoint import Handle, Source, Tensor
from .._errors import DamagedError, InvalidError, Result, UnsupportedError, listed
from .._library import check, decode, interruptibly, library, log
from .._model import _shares
from .._model._adam import MOMENTS, Adam, Group
from .._model._matching import Match
from .._saving import _state
from .._saving._description import names_of
from ._staging import Read

_MAX_PATH = 4096
_NO_STATE = (
    "%s. To start from its weights with a new optimizer, leave out `optimizer`, or name your run "
    "with `resume`"
)


def find_saved(path: Source) -> str | None:
    """The checkpoint at `path`, or the last step if it is a run; None before the first save."""
    if "\0" in os.fspath(path):
        raise InvalidError(f"{os.fspath(path)!r} holds a null character")
    found = ctypes.create_string_buffer(_MAX_PATH)
    interruptibly(lambda: check(library().cs_find_saved(found, len(found), os.fsencode(path))))
    return decode(found.value) or None


def _read_state_file(handle: Handle) -> bytes:
    size = ctypes.c_size_t()
    check(library().cs_checkpoint_state(None, size, handle.pointer))
    text = ctypes.create_string_buffer(size.value)
    check(library().cs_checkpoint_state(text, size, handle.pointer))
    return text.raw


class Resumption:
    """How far a checkpoint's run had come, and what `save` wrote beside the tensors. Any other
    program's checkpoint has only the first."""

    def __init__(self, handle: Handle, is_needed: bool) -> None:
        self.handle = handle
        catalog = library().cs_checkpoint_catalog(handle.pointer)
        self.step = int(library().cs_catalog_summary(catalog).step)
        self._is_needed = is_needed
        try:
            self._parse(_read_state_file(handle))
        except DamagedError as error:
            if is_needed:
                raise
            log.warning("loading the weights alone: %s", error)
            self._parse(b"")

    def _parse(self, text: bytes) -> None:
        source = self.handle.source
        try:
            record = json.loads(text or "{}")
            if record.get("version", 1) != 1:
                raise UnsupportedError(f"{source}: its state is from a newer coloshard; upgrade")
            optimizer = record.get("optimizer", {})
            self._common = _state.decode_entries(record.get("state", {}))
            self._ranks = tuple(map(_state.decode_entries, record.get("ranks", [])))
            self.adam_steps = {name: int(it) for name, it in optimizer.get("steps", {}).items()}
            self.trainer = dict(_state.decode(optimizer.get("trainer")) or {})
            self.groups = [
                (set(it["parameters"]), dict(_state.decode(it["settings"])))
                for it in optimizer.get("groups", [])
            ]
        except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
            message = f"{source}: its training_state.json is malformed ({error!r}); copy it again"
            raise DamagedError(message) from error

    def position(self) -> _abi.cs_run_position:
        """Raises unless it has an optimizer's state."""
        position = _abi.cs_run_position()
        try:
            check(library().cs_checkpoint_position(position, self.handle.pointer))
        except InvalidError as error:
            raise InvalidError(_NO_STATE % error) from None
        return position

    def added_to(self, result: Result, group: dist.ProcessGroup | None) -> Result:
        """What differed between the ranks belongs to no one in a job of another size."""
        is_distributed = dist.is_available() and dist.is_initialized()
        rank, size = (
            (dist.get_rank(group), dist.get_world_size(group)) if is_distributed else (0, 1)
        )
        own = self._ranks[rank] if len(self._ranks) == size else {}
        if self._ranks and len(self._ranks) != size and self._is_needed:
            keys = listed(tuple(sorted({key for it in self._ranks for key in it})))
            message = "%d ranks saved their own %s, which %d ranks find in rank_states"
            log.warning(message, len(self._ranks), keys, size)
        return dataclasses.replace(
            result, step=self.step, state=self._common | own, rank_states=self._ranks
        )


def _with_moments(match: Match) -> Tensor | None:
    """An optimizer has a tied parameter under just one of its names."""
    return next((it for it in [match.stored, *match.rivals] if {*MOMENTS} <= it.roles.keys()), None)


def _assign(entries: dict[str, Any], key: str, value: Any) -> None:
    """A rate that is a tensor stays that tensor, which a compiled step may have captured."""
    if isinstance(entries.get(key), torch.Tensor):
        entries[key].fill_(float(value))
    else:
        entries[key] = float(value) if isinstance(value, torch.Tensor) else value


class Restoration:
    """Making one changes nothing, and raises if the optimizer cannot be restored. Without a
    resumption, the optimizer begins anew, and gets only its masters."""

    def __init__(
        self, model: nn.Module, adam: Adam, matches: list[Match], resumption: Resumption | None
    ) -> None:
        self._adam, self._resumption = adam, resumption
        self._names = {tensor: names[0] for tensor, names in names_of(model).items()}
        trained = {*adam.parameters()}
        self._matches = [it for it in matches if it.target in trained]
        self._restored: dict[torch.Tensor, Tensor] = {}
        self.fresh: tuple[str, ...] = ()
        if resumption is None:
            return
        self._position = resumption.position()
        self._restored = {it.target: found for it in self._matches if (found := _with_moments(it))}
        if not self._restored:
            cause = "has no optimizer state for any parameter that is trained here"
            raise InvalidError(_NO_STATE % f"{resumption.handle.source} {cause}")
        self.fresh = tuple(self._names[it] for it in adam.parameters() if it not in self._restored)

    def _restore_settings(self, group: Group, resumption: Resumption) -> None:
        """As `load_state_dict` does, since a scheduler keeps the current rate only there. Groups
        are known by their parameters, as they may be in another order, or divided otherwise."""
        names = {self._names[it] for it in group.parameters if it in self._restored}
        found = [settings for members, settings in resumption.groups if names & members]
        if found and all(repr(it) == repr(found[0]) for it in found):
            for key, value in found[0].items():
                _assign(group.entries, key, value)
        elif found:
            message = "the group of %s keeps its settings, as it was saved as several that differ"
            log.warning(message, min(names))

    def _restore_counts(self, resumption: Resumption) -> None:
        adam, position, steps = self._adam, self._position, resumption.adam_steps
        adam.reset({it: steps.get(self._names[it], position.adam_step) for it in self._restored})
        for group in adam.groups:
            self._restore_settings(group, resumption)
        adam.restore_trainer(position.step, position.loss_scale, resumption.trainer)
        if self.fresh:
            log.warning("Adam begins anew for what was not trained before: %s", listed(self.fresh))

    def prepare(self) -> list[Read]:
        """Sets all but the values of masters and moments, and returns the reads of those."""
        adam = self._adam
        if self._resumption:
            self._restore_counts(self._resumption)
        else:
            adam.reset({})
        reads, rounded = [], []
        for name, target, stored, _ in self._matches:
            stored = self._restored.get(target, stored)
            has_master = "master" in stored.roles
            wanted = {role: role for role in MOMENTS if target in self._restored}
            if adam.has_masters:
                wanted["master"] = "master" if has_master else "working"
            elif wanted and has_master and _shares.local(target).itemsize < 4:
                rounded.append(name)
            roles = adam.roles_of(target) if wanted else {}
            for role, stored_role in wanted.items():
                parts = adam.parts(name, target, roles[role])
                reads += [Read(stored, stored_role, part) for part in parts]
        if rounded:
            log.warning(
                "PyTorch's Adam has no place for the fp32 masters of %s; to keep their precision, "
                "build the model in float32 and train it in mixed precision",
                listed(tuple(rounded)),
            )
        return reads


def check_same_step(source: str, steps: list[int | None]) -> None:
    """On disks of their own, a job that died while it committed can leave some ranks ahead."""
    if len({*steps}) > 1:
        seen = (
            f"rank {steps.index(step)} finds " + ("nothing" if step is None else f"step {step}")
            for step in dict.fromkeys(steps)
        )
        raise DamagedError(f"{source}: {', '.join(seen)}; name a step that every host has")
