"""Megatron's per-rank form of a Llama of one layer, on tp 2, with each kind of optimizer."""

import argparse

import torch

CONFIG = {"model_type": "llama", "vocab_size": 4, "hidden_size": 4, "intermediate_size": 2}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 2}
SHAPES = {
    "embedding.word_embeddings.weight": (2, 4),
    "decoder.layers.0.input_layernorm.weight": (4,),
    "decoder.layers.0.self_attention.linear_proj.weight": (4, 2),
    "decoder.layers.0.self_attention.linear_qkv.weight": (6, 4),
    "decoder.layers.0.pre_mlp_layernorm.weight": (4,),
    "decoder.layers.0.mlp.linear_fc1.weight": (2, 4),
    "decoder.layers.0.mlp.linear_fc2.weight": (4, 1),
    "decoder.final_layernorm.weight": (4,),
    "output_layer.weight": (2, 4),
}
ROLES = ["param", "exp_avg", "exp_avg_sq"]


def rank_objects(is_distributed):
    """The objects of one rank's files, by name."""
    masters = [torch.randn(shape) for shape in SHAPES.values()]
    group = {"step": 2, "params": list(range(len(masters)))}
    optimizer = {"optimizer": {"param_groups": [group]}}
    state = {
        "model": {name: master.bfloat16() for name, master in zip(SHAPES, masters, strict=True)},
        "args": argparse.Namespace(tensor_model_parallel_size=2),
        "iteration": 2,
        "optimizer": optimizer,
    }
    if is_distributed:
        flat = torch.cat([torch.cat([m.flatten(), torch.zeros(64)])[:64] for m in masters[::-1]])
        buffers = {0: {"bf16": dict.fromkeys(ROLES, flat)}}
        return {"model_optim_rng.pt": state, "distrib_optim.pt": buffers}
    optimizer["optimizer"]["state"] = {i: dict.fromkeys(ROLES, m) for i, m in enumerate(masters)}
    optimizer["fp32_from_fp16_params"] = [masters]
    return {"model_optim_rng.pt": state}


def saves():
    for is_distributed in [False, True]:
        objects = rank_objects(is_distributed).items()
        yield {f"mp_rank_0{rank}/{name}": value for rank in range(2) for name, value in objects}
