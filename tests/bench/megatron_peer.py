"""Qwen3-MoE between the Hub's form and Megatron's, as a PyTorch script would do it: load, map and
save. It builds no model, which makes it quicker than Megatron-Bridge."""

import importlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as checkpoint
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path(__file__).parents[1]))
importlib.import_module("support.trainers.megatron_cpu")
megatron: Any = importlib.import_module("megatron.core.dist_checkpointing")

TP = 2
LAYERS = "decoder.layers."
QKV = LAYERS + "self_attention.linear_qkv.weight"
FC1, FC2 = (f"{LAYERS}mlp.experts.experts.linear_fc{n}.weight" for n in (1, 2))
# Each Hub name has its key, and the dimension that tp divides.
AROUND_LAYERS = {
    "model.embed_tokens.weight": ("embedding.word_embeddings.weight", 0),
    "model.norm.weight": ("decoder.final_layernorm.weight", None),
    "lm_head.weight": ("output_layer.weight", 0),
}
IN_A_LAYER = {
    "input_layernorm.weight": ("self_attention.linear_qkv.layer_norm_weight", None),
    "self_attn.q_norm.weight": ("self_attention.q_layernorm.weight", None),
    "self_attn.k_norm.weight": ("self_attention.k_layernorm.weight", None),
    "self_attn.o_proj.weight": ("self_attention.linear_proj.weight", 1),
    "post_attention_layernorm.weight": ("pre_mlp_layernorm.weight", None),
    "mlp.gate.weight": ("mlp.router.weight", None),
}


def shards(
    key: str, tensor: torch.Tensor, split: int | None, *stack: tuple[int, int]
) -> Iterator[Any]:
    """`stack` has an index and a count for the layers, and for the experts."""
    places = [(axis, *place) for axis, place in enumerate(stack)]
    for rank, part in enumerate([tensor] if split is None else tensor.chunk(TP, split)):
        own = [] if split is None else [(len(stack) + split, rank, TP)]
        yield megatron.ShardedTensor.from_rank_offsets(
            key, part.contiguous(), *places, *own, prepend_axis_num=len(stack)
        )


def layer_shards(hub: dict[str, torch.Tensor], config: dict[str, int], layer: int) -> Iterator[Any]:
    prefix, place = f"model.layers.{layer}.", (layer, config["num_hidden_layers"])
    for name, (key, split) in IN_A_LAYER.items():
        yield from shards(LAYERS + key, hub[prefix + name], split, place)
    groups = (config["num_key_value_heads"], -1)
    parts = [hub[f"{prefix}self_attn.{x}_proj.weight"].unflatten(0, groups) for x in "qkv"]
    yield from shards(QKV, torch.cat(parts, 1).flatten(0, 1), 0, place)
    for number in range(config["num_experts"]):
        expert, inner = f"{prefix}mlp.experts.{number}.", (number, config["num_experts"])
        halves = [hub[f"{expert}{x}_proj.weight"] for x in ("gate", "up")]
        yield from shards(FC1, torch.cat(halves), 0, place, inner)  # Megatron saves them apart
        yield from shards(FC2, hub[expert + "down_proj.weight"], None, place, inner)


def to_megatron(source: Path, output: Path) -> None:
    config = json.loads((source / "config.json").read_text())
    hub = load_file(source / "model.safetensors")
    state = [it for name, (key, at) in AROUND_LAYERS.items() for it in shards(key, hub[name], at)]
    for layer in range(config["num_hidden_layers"]):
        state += layer_shards(hub, config, layer)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    megatron.save({"model": state}, str(output))


def to_hub(source: Path, output: Path) -> None:
    config = json.loads((source / "config.json").read_text())
    entries: Any = checkpoint.FileSystemReader(source).read_metadata().state_dict_metadata
    state = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if hasattr(entry, "size")
    }
    checkpoint.load(state, checkpoint_id=source)
    hub = {name: state[key] for name, (key, _) in AROUND_LAYERS.items()}
    groups, head = config["num_key_value_heads"], config["head_dim"]
    for layer in range(config["num_hidden_layers"]):
        own = {name: state[LAYERS + key][layer] for name, (key, _) in IN_A_LAYER.items()}
        fused = state[QKV][layer].unflatten(0, (groups, -1))
        parts = fused.split([fused.shape[1] - 2 * head, head, head], 1)
        for x, part in zip("qkv", parts, strict=True):
            own[f"self_attn.{x}_proj.weight"] = part.flatten(0, 1)
        for number in range(config["num_experts"]):
            matrices = [*state[FC1][layer, number].chunk(2), state[FC2][layer, number]]
            for x, matrix in zip(("gate", "up", "down"), matrices, strict=True):
                own[f"mlp.experts.{number}.{x}_proj.weight"] = matrix
        hub |= {f"model.layers.{layer}.{name}": tensor for name, tensor in own.items()}
    save_file(hub, output / "model.safetensors")
