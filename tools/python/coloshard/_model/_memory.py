"""Gives memory to the tensors of a model on the meta device."""

import torch
from torch import nn

from . import _shares


def default_device(tensors: list[torch.Tensor]) -> str:
    meshes = (tensor.device_mesh for tensor in tensors if hasattr(tensor, "device_mesh"))
    return next((str(mesh.device_type) for mesh in meshes), "cpu")


def fsdp_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "_get_fsdp_state")]


def allocate(model: nn.Module, tensors: list[torch.Tensor], device: torch.device) -> None:
    # torch cannot swap a tensor while a view or a weak reference points to it.
    recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    for module in recurrent:
        module._flat_weight_refs = []
    for tensor in sorted(tensors, key=lambda it: it._base is None):
        _shares.allocate(tensor, device)
    for module in recurrent:
        module._init_flat_weights()
    if fsdp_modules(model):
        # FSDP2 now adopts the memory and pads uneven shards. Later, that would copy their values.
        model._apply(lambda tensor: tensor)
