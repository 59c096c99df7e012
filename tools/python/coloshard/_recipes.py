"""Remembers how modules on the meta device were constructed, so that it can be done again.

A meta tensor keeps no trace of its initialization, and a module need keep none of its arguments:
a ResNet is the same object with and without `zero_init_residual`. So `nn.Module.__new__` notes the
arguments of each outermost constructor that runs on the meta device, as a Recipe. Every module made
while that constructor runs gets a Mark with its place in the order of construction. When the recipe
is followed again, the module made at the same place is its twin, however the model has been
wrapped, sharded, renamed or pruned since.
"""

import argparse
import contextlib
import copy
import dataclasses
import functools
import itertools
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves, tree_map

_MARK = "_coloshard_mark"
# These wrap a finished model, and initialize nothing.
_WRAPPERS = ("torch.distributed.", "torch._dynamo.")
_IN_PLACE = re.compile(r"[a-z]\w*_|__(setitem|iadd|isub|imul|itruediv|idiv)__")
_serials = itertools.count()
_is_rebuilding = ContextVar("is_rebuilding", default=False)
_is_applying = ContextVar("is_applying", default=False)


class Recipe:
    """A call of a constructor that no other constructor made."""

    def __init__(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.serial, self.cls, self.dtype = next(_serials), cls, torch.get_default_dtype()
        self.arguments = tree_map(_snapshot, (args, kwargs))
        self.counts: Counter[str] = Counter()  # of the modules made so far, by class
        # The modules among the arguments, with the children that each has at this moment.
        given = (it for it in tree_leaves(self.arguments) if isinstance(it, nn.Module))
        self.children = {it: dict(it._modules) for module in given for it in module.modules()}

    def next_mark(self, kind: str) -> "Mark":
        """Each class is counted apart, so that a module which only the first run makes, in a lazy
        import for example, shifts no others."""
        self.counts[kind] += 1
        return Mark(self, kind, self.counts[kind])


@dataclasses.dataclass(eq=False)
class Mark:
    recipe: Recipe
    kind: str  # the name of the module's class
    place: int
    # Aliases of the meta parameters that constructors registered. They go on counting in-place
    # writes when sharding has replaced the parameter, and never have memory.
    aliases: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    # Tensors that got memory in spite of the meta device, as torch.Tensor(3, 4) does.
    eager: set[str] = dataclasses.field(default_factory=set)
    # Meta tensors that were assigned, or written by `apply`, outside any constructor.
    assigned: set[str] = dataclasses.field(default_factory=set)

    def __deepcopy__(self, memo: object) -> "Mark":
        """A constructor may go on to initialize its copy afresh, so that has a place of its own.
        Any other copy has the values of its original."""
        builder = mark_of(_under_construction())
        mark = builder.recipe.next_mark(self.kind) if builder else self
        return dataclasses.replace(mark, aliases={}, eager={*self.eager}, assigned={*self.assigned})

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model holds None instead, so that it loads without this package."""
        return type(None), ()


def mark_of(module: nn.Module | None) -> Mark | None:
    return None if module is None else module.__dict__.get(_MARK)


def _snapshot(argument: Any) -> Any:
    """Configs are copied, since constructors and their callers often change them."""
    if dataclasses.is_dataclass(argument) or isinstance(argument, argparse.Namespace):
        with contextlib.suppress(Exception):  # It may hold a process group, for example.
            return argument if isinstance(argument, nn.Module) else copy.deepcopy(argument)
    return argument


def _under_construction() -> nn.Module | None:
    """The innermost module whose `__init__` is running."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not rebuild.__code__:
        if frame.f_code.co_name == "__init__" and frame.f_code.co_argcount:
            owner = frame.f_locals.get(frame.f_code.co_varnames[0])
            if issubclass(type(owner), nn.Module):
                return owner
        frame = frame.f_back
    return None


def _is_meta(device: object) -> bool:
    return isinstance(device, (str, torch.device)) and str(device) == "meta"


def default_device_is_meta() -> bool:
    """Unlike `torch.get_default_device`, this makes no tensor, which a tracer would record."""
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return _is_meta(next((it.device for it in modes if isinstance(it, DeviceContext)), None))


def _note_construction(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    parent, kind = _under_construction(), type(module).__qualname__
    if parent is not None:
        # If the parent is not on record, then neither is what it does to this child.
        if mark := mark_of(parent):
            module.__dict__[_MARK] = mark.recipe.next_mark(kind)
        return
    is_wanted = default_device_is_meta() or _is_meta(kwargs.get("device")) or _is_rebuilding.get()
    if is_wanted and not type(module).__module__.startswith(_WRAPPERS):
        _watch_changes()
        module.__dict__[_MARK] = Recipe(type(module), args, kwargs).next_mark(kind)


def _note_registration(module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
    if torch.compiler.is_compiling() or not (mark := mark_of(module)):
        return
    if type(tensor) not in (torch.Tensor, nn.Parameter):  # None, or the result of sharding
        return
    assert tensor is not None
    mark.eager.discard(name)
    if _under_construction() is None:
        if tensor.is_meta:
            mark.assigned.add(name)
    elif not tensor.is_meta:
        mark.eager.add(name)
    elif isinstance(tensor, nn.Parameter):
        mark.aliases[name] = tensor.detach()


class _Writes(TorchFunctionMode):  # type: ignore[misc]
    """Finds the meta storages that are written, even in ways that no version counter notices."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, caller = getattr(func, "__name__", ""), sys._getframe(1).f_globals.get("__name__", "")
        if func == torch.Tensor.is_meta.__get__:  # trunc_normal_ and others ask, and do no more.
            is_write = caller == "torch.nn.init"
        elif func == torch.Tensor.data.__set__:  # Module.to does this too.
            is_write = not caller.startswith("torch.")
        else:
            is_write = name != "requires_grad_" and bool(_IN_PLACE.fullmatch(name))
        tensor = args[0] if args else (kwargs or {}).get("tensor")
        if is_write and (storage := _meta_storage(tensor)):
            self.storages.add(storage)
        return func(*args, **(kwargs or {}))


def _meta_storage(tensor: Any) -> int | None:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
    return tensor.untyped_storage()._cdata if is_plain and tensor.is_meta else None


def _watch_apply() -> None:
    """`model.apply(init_weights)` is the usual way to initialize a model after its constructor."""
    plain_apply = nn.Module.apply

    @functools.wraps(plain_apply)
    def apply(self: nn.Module, fn: Callable[[nn.Module], None]) -> nn.Module:
        if _is_applying.get() or _is_rebuilding.get() or _under_construction() is not None:
            return plain_apply(self, fn)
        watched = [
            (mark, name, storage)
            for module in self.modules()
            if (mark := mark_of(module))
            for name, tensor in module._parameters.items()
            if (storage := _meta_storage(tensor))
        ]
        writes, token = _Writes(), _is_applying.set(True)
        try:
            with writes if watched else contextlib.nullcontext():
                return plain_apply(self, fn)
        finally:
            _is_applying.reset(token)
            for mark, name, storage in watched:
                if storage in writes.storages:
                    mark.assigned.add(name)

    nn.Module.apply = apply


@functools.cache
def _watch_changes() -> None:
    """Only programs that build a model on the meta device pay for these."""
    _watch_apply()
    nn.modules.module.register_module_parameter_registration_hook(_note_registration)
    nn.modules.module.register_module_buffer_registration_hook(_note_registration)


def watch() -> None:
    """From now on, modules that are constructed on the meta device get marks."""

    def __new__(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # Dynamo can trace no more than this.
            return object.__new__(cls)
        following = super(nn.Module, cls).__new__
        module = following(cls) if following is object.__new__ else following(cls, *args, **kwargs)
        _note_construction(module, args, kwargs)
        return module

    nn.Module.__new__ = staticmethod(__new__)


def _with_prerequisites(recipes: Iterable[Recipe]) -> list[Recipe]:
    """Adds the recipes of the modules that these were given, and restores the original order."""
    found, pending = set(), list(recipes)
    while pending:
        if (recipe := pending.pop()) not in found:
            found.add(recipe)
            pending += [mark.recipe for mark in filter(None, map(mark_of, recipe.children))]
    return sorted(found, key=lambda recipe: recipe.serial)


def _stand_in(module: nn.Module) -> nn.Module:
    """For an argument without a recipe, such as a loaded backbone, which must not be changed."""
    twin = object.__new__(type(module))
    vars(twin).update(
        {k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(module).items()}
    )
    for name, it in module.named_parameters(recurse=False):
        twin._parameters[name] = nn.Parameter(it.detach(), it.requires_grad)
    return twin


def rebuild(recipes: Iterable[Recipe], device: str) -> Callable[[nn.Module], nn.Module | None]:
    """Follows the recipes again. Gives a function from a module to its twin."""
    twins: dict[tuple[Recipe, str, int], nn.Module] = {}

    def twin_of(module: nn.Module) -> nn.Module | None:
        mark = mark_of(module)
        return twins.get((mark.recipe, mark.kind, mark.place)) if mark else None

    def twin_of_argument(recipe: Recipe, argument: Any) -> Any:
        if not isinstance(argument, nn.Module):
            return device if _is_meta(argument) else _snapshot(argument)
        twin = twin_of(argument)
        twin = _stand_in(argument) if twin is None else twin
        children = recipe.children[argument].items()
        vars(twin)["_modules"] = {name: twin_of_argument(recipe, it) for name, it in children}
        return twin

    dtype, token = torch.get_default_dtype(), _is_rebuilding.set(True)
    try:
        for recipe in _with_prerequisites(recipes):
            torch.set_default_dtype(recipe.dtype)
            args, kwargs = tree_map(functools.partial(twin_of_argument, recipe), recipe.arguments)
            built = recipe.cls(*args, **kwargs)
            again = vars(built)[_MARK].recipe
            for module in built.modules():
                mark = mark_of(module)
                # If the two runs made different numbers of a class, its places tell nothing.
                if (
                    mark
                    and mark.recipe is again
                    and again.counts[mark.kind] == recipe.counts[mark.kind]
                ):
                    twins[recipe, mark.kind, mark.place] = module
    finally:
        torch.set_default_dtype(dtype)
        _is_rebuilding.reset(token)
    return twin_of
