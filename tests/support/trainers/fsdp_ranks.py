"""Trains under FSDP1 and FSDP2 on the CPU, and saves one file a rank by the calls that verl makes.

Usage: python -m support.trainers.fsdp_ranks, in a folder that has the models named in CASES and
tokens.pt. Each case becomes NAME/global_step_N/actor for the steps in SAVED, with every role of
the last of those whole in NAME.safetensors, and each step's loss in NAME.json.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support import reference

RANKS = 4
RECIPE = reference.Recipe(steps=4, global_batch=12, weight_decay=0, clip=0)
SAVED = [1, 2]


class Case(NamedTuple):
    version: int
    model: str
    mesh: dict | None  # FSDP1 without one saves ShardedTensors
    options: dict = {}
    frozen: str = "nothing"


FLAT, HYBRID = {"fsdp": 4}, {"ddp": 2, "fsdp": 2}
CASES = {
    "fsdp2": Case(2, "llama", FLAT),
    "fsdp2-hybrid": Case(2, "tied", HYBRID),
    "fsdp2-tp": Case(2, "llama", {"fsdp": 2, "tp": 2}),
    "fsdp2-experts": Case(2, "experts", FLAT),
    "fsdp2-frozen": Case(2, "llama", FLAT, frozen=".0."),
    "fsdp1": Case(1, "llama", FLAT),
    "fsdp1-sharded-tensors": Case(1, "tied", None),
    "fsdp1-hybrid": Case(1, "llama", HYBRID, {"sharding_strategy": ShardingStrategy.HYBRID_SHARD}),
    "fsdp1-orig-params": Case(1, "tied", FLAT, {"use_orig_params": True}),
    "fsdp1-one-unit": Case(1, "llama", FLAT, {"auto_wrap_policy": None}),
}
# What earlier releases of PyTorch pickle of a mesh, imitated.
EARLIER_MESHES = {
    "odd-ranks": {"mesh": torch.arange(RANKS).view(2, 2)},
    "odd-layout": {"_layout": {"shape": (2, 2), "stride": (2, 1)}},
}


def wrap(model, case):
    mesh = case.mesh and dist.init_device_mesh(
        "cpu", tuple(case.mesh.values()), mesh_dim_names=tuple(case.mesh)
    )
    layers = model.model.layers
    if case.version == 1:
        options = {"auto_wrap_policy": ModuleWrapPolicy({type(layers[0])})} | case.options
        return FSDP(model, device_id=torch.device("cpu"), device_mesh=mesh, **options)
    if "tp" in case.mesh:
        plan = dict.fromkeys(["gate_proj", "up_proj"], ColwiseParallel())
        for layer in layers:
            parallelize_module(layer.mlp, mesh["tp"], plan | {"down_proj": RowwiseParallel()})
        mesh = mesh["fsdp"]
    for module in [*layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def rank_file(folder, kind):
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{kind}_world_size_{RANKS}_rank_{dist.get_rank()}.pt"


def save(folder, model, optimizer, step):
    with (
        FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
        if isinstance(model, FSDP)
        else contextlib.nullcontext()
    ):
        torch.save(model.state_dict(), rank_file(folder, "model"))
    torch.save(optimizer.state_dict(), rank_file(folder, "optim"))
    torch.save({"lr_scheduler": {"last_epoch": step}}, rank_file(folder, "extra_state"))
    if dist.get_rank() == 0:
        model.config.save_pretrained(folder / "huggingface")
        (folder.parents[1] / "latest_checkpointed_iteration.txt").write_text(str(step))


def save_whole(path, model, optimizer):
    weights, adam = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    roles = {f"working/{name}": tensor for name, tensor in weights.items()}
    for name, state in adam["state"].items():
        roles |= {f"{role}/{name}": state[role] for role in state.keys() - {"step"}}
    if dist.get_rank() == 0:
        save_file({name: tensor.clone().contiguous() for name, tensor in roles.items()}, path)


def train(name, case, samples):
    model = reference.load(case.model, dropout=0).train()
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(case.frozen not in key)
    model = wrap(model, case)
    optimizer = torch.optim.AdamW(
        model.parameters(), RECIPE.lr, RECIPE.betas, RECIPE.eps, weight_decay=0, foreach=False
    )
    losses = []
    for step in range(1, RECIPE.steps + 1):
        batch = samples[(step - 1) * RECIPE.global_batch : step * RECIPE.global_batch]
        loss = reference.mean_loss(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step in SAVED:
            save(Path(name, f"global_step_{step}", "actor"), model, optimizer, step)
        if step == SAVED[-1]:
            save_whole(f"{name}.safetensors", model, optimizer)
    if dist.get_rank() == 0:
        Path(f"{name}.json").write_text(json.dumps(losses))


def save_oddities():
    """Tensors that FSDP does not make: uneven shares in two dimensions, and a partial sum."""
    mesh = dist.init_device_mesh("cpu", (2, 2))
    whole = torch.arange(35.0).reshape(5, 7)
    state = {
        "blocks": distribute_tensor(whole, mesh, [Shard(1), Shard(0)]),
        "rows": distribute_tensor(whole, mesh, [Shard(0), Shard(0)]),
        "one_row": distribute_tensor(whole[:1], mesh, [Shard(0), Shard(0)]),
        "buffer": whole + dist.get_rank(),
    }
    torch.save(state, rank_file(Path("odd"), "model"))
    for name, kept in EARLIER_MESHES.items():
        earlier = kept | {"_coordinate_on_dim": list(mesh.get_coordinate())}
        with mock.patch.object(type(mesh), "__getstate__", lambda _, own=earlier: own):
            torch.save(state, rank_file(Path(name), "model"))
    partial = DTensor.from_local(whole, mesh, [Partial(), Shard(0)])
    torch.save({"sum": partial}, rank_file(Path("partial"), "model"))


def run_rank(rank, samples):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", Path("meeting").resolve().as_uri(), rank=rank, world_size=RANKS)
    for name, case in CASES.items():
        train(name, case, samples)
    save_oddities()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    reference.load("llama", dropout=0)  # before the fork, so that its imports are paid for once
    torch.multiprocessing.start_processes(
        run_rank, (torch.load("tokens.pt", weights_only=False),), RANKS, start_method="fork"
    )
