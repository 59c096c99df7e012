"""The bytes that PyTorch saves for backward in transformers' own model, on the meta device."""

import sys
from unittest import mock

import torch
from transformers import AttentionInterface

from support import tiny


def _flash_attention(module, query, key, value, mask, **options):
    """The operator that a GPU would choose. The meta device would keep every pair's score."""
    output = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, is_causal=True)[
        0
    ]
    return output[..., : value.shape[-1]].transpose(1, 2).contiguous(), None


AttentionInterface.register("as_on_a_gpu", _flash_attention)


class _FusedDeltaRule(torch.autograd.Function):
    """Keeps its inputs, as a fused kernel does. transformers' fallback keeps every chunk's work."""

    @staticmethod
    def forward(context, query, key, value, *gates):
        context.save_for_backward(query, key, value, *gates)
        return torch.empty_like(value)


def _delta_rule(query, key, value, g, beta, **options):
    return _FusedDeltaRule.apply(query, key, value, g, beta), None


def saved_for_backward(config, length):
    """For one sample of text in bf16, with its loss. Also returns the number of parameters."""
    with torch.device("meta"):
        model = tiny.build(config, dtype=torch.bfloat16, attn_implementation="as_on_a_gpu").train()
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    ids = torch.zeros(1, length, dtype=torch.long, device="meta")
    source = sys.modules[type(model).__module__]
    with (
        mock.patch.object(source, "torch_chunk_gated_delta_rule", _delta_rule, create=True),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
    ):
        model(input_ids=ids, labels=ids, use_cache=False)
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage()._cdata, None)
    return sum(storage.nbytes() for storage in storages.values()), model.num_parameters()
