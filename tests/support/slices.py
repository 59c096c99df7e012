"""What each rank of a mesh of four axes should hold of a model, from the rules in docs/layouts.md.

It knows tensors by their names and the config alone, and deals out indices with torch.chunk.
"""

import json
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from support.shards import chunk

NOTHING = [torch.arange(0)]
TOWER = r"visual\.|vision_|multi_modal_projector\."
EXPERT_COUNTS = ["n_routed_experts", "num_local_experts", "num_experts"]


class Mesh(NamedTuple):
    pp: int = 1
    dp: int = 1
    ep: int = 1
    tp: int = 1

    def __str__(self):
        return ",".join(f"{axis}={size}" for axis, size in self._asdict().items())

    @property
    def size(self):
        return math.prod(self)

    def coordinates(self, rank):
        return Mesh(*map(int, np.unravel_index(rank, self)))


def evenly(indices, tp, index):
    return chunk(indices, tp, index)


def in_units(count):
    """Whole units, such as heads. With fewer units than ranks, neighbours share one."""

    def deal(indices, tp, index):
        units = indices.view(count, -1).repeat_interleave(max(tp // count, 1), dim=0)
        return chunk(units, tp, index).flatten()

    return deal


def in_sections(sizes, deal):
    return lambda indices, *rank: torch.cat([deal(it, *rank) for it in indices.split(sizes)])


def in_halves(indices, *rank):
    return in_sections(len(indices) // 2, evenly)(indices, *rank)


def in_pairs(indices, *rank):
    return in_units(len(indices) // 2)(indices, *rank)


class Slicer:
    """A `select` for shards.assert_ranks_hold, for the model in a folder."""

    def __init__(self, folder, is_tied=False):
        self.config = json.loads(Path(folder, "config.json").read_text())
        self.text = self.config.get("text_config", self.config)
        self.layers = self.text["num_hidden_layers"]
        self.experts = next((self.text[key] for key in EXPERT_COUNTS if self.text.get(key)), 0)
        self.is_tied = is_tied

    def __call__(self, name, shape, mesh, rank):
        at = mesh.coordinates(rank)
        if at.pp not in self.stages_of(name, mesh.pp):
            return NOTHING
        selection = [torch.arange(length) for length in shape]
        own_experts = chunk(torch.arange(self.experts), mesh.ep, at.ep)
        dp, dp_index = mesh.dp, at.dp
        if single := re.search(r"\.experts\.(\d+)\.", name):
            if int(single[1]) not in own_experts:
                return NOTHING
        elif ".experts." in name and shape[:1] == [self.experts]:
            selection[0] = own_experts
        else:
            dp, dp_index = mesh.dp * mesh.ep, at.dp * mesh.ep + at.ep
        if "_scale" in name or not shape:
            return selection
        for pattern, (dim, deal) in self.splits_of(name, shape).items():
            if re.search(rf"(^|\.)({pattern})$", name):
                selection[dim] = deal(selection[dim], mesh.tp, at.tp)
                break
        selection[0] = chunk(selection[0], dp, dp_index)
        return selection

    def stages_of(self, name, stages):
        if re.search(TOWER, name):
            return {0}
        if "embed_tokens" in name and "layers." not in name:
            return {0, stages - 1} if self.is_tied else {0}
        layer = re.search(r"layers\.(\d+)\.", name)
        runs = np.array_split(range(self.layers), stages)
        if not layer or name.startswith("mtp.") or int(layer[1]) >= self.layers:
            return {stages - 1}
        return {stage for stage, run in enumerate(runs) if int(layer[1]) in run}

    def splits_of(self, name, shape):
        """From the ends of names to the dimension that tp divides, and how it does."""
        if re.search(TOWER, name):
            return self.tower_splits() if self.config["model_type"] == "llama4" else {}
        if ".linear_attn." in name:
            return self.delta_net_splits()
        if len(shape) == 3 and ".experts." in name:
            inner = 2 if shape[1] == self.text["hidden_size"] else 1
            is_interleaved = self.text["model_type"] == "gpt_oss"
            return {
                "gate_up_proj": (inner, in_pairs if is_interleaved else in_halves),
                "down_proj": (inner, evenly),
            }
        heads = in_units(self.text["num_attention_heads"])
        return {
            r"(embed_tokens|lm_head|gate_proj|up_proj|w1|w3)\.(weight|bias)": (0, evenly),
            r"(down_proj|w2)\.weight": (1, evenly),
            r"gate_up_proj\.weight": (0, in_halves),
            r"gate_up_proj_bias": (1, in_pairs),
            r"(q_proj|q_b_proj|kv_b_proj)\.(weight|bias)|sinks": (0, heads),
            r"[kv]_proj\.(weight|bias)": (0, in_units(self.text["num_key_value_heads"])),
            r"o_proj\.weight": (1, heads),
        }

    def delta_net_splits(self):
        """A key head takes its value heads with it."""
        heads = in_units(self.text["linear_num_key_heads"])
        keys, values = (
            self.text[f"linear_num_{kind}_heads"] * self.text[f"linear_{kind}_head_dim"]
            for kind in ["key", "value"]
        )
        return {
            r"(conv1d|in_proj_qkv)\.weight": (0, in_sections([keys, keys, values], heads)),
            r"in_proj_(qkvz|ba|z|a|b)\.weight|dt_bias|A_log": (0, heads),
            r"out_proj\.weight": (1, heads),
        }

    def tower_splits(self):
        """Only Llama 4's tower is divided, as in transformers' own plan for it."""
        heads = in_units(self.config["vision_config"]["num_attention_heads"])
        return {
            r"[qkv]_proj\.(weight|bias)": (0, heads),
            r"o_proj\.weight": (1, heads),
            r"vision_adapter\.mlp\.fc1\.weight": (0, evenly),
            r"vision_adapter\.mlp\.fc2\.weight": (1, evenly),
        }
