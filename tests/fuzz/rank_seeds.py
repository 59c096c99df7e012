"""Seeds of one file a rank, and of optimizers that know their parameters by position."""

import io
import json
import warnings

import torch
import torch.distributed as dist
from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from fuzz import megatron_seeds

RANKS = 2


def legacy(value):
    """The form without checksums, which a mutant need not get past."""
    buffer = io.BytesIO()
    torch.save(value, buffer, _use_new_zipfile_serialization=False)
    return buffer.getvalue()


def adam(moments):
    state = {i: {"step": 2, "exp_avg": m, "exp_avg_sq": m} for i, m in enumerate(moments)}
    return {"state": state, "param_groups": [{"params": list(state)}]}


def files_of_rank(rank):
    """Under FSDP2 on two axes, and under FSDP1 with flat units."""
    mesh = dist.init_device_mesh("cpu", (1, RANKS))
    rows = DTensor.from_local(torch.ones(1, 2), mesh, [Replicate(), Shard(0)])
    sharded = _create_chunk_sharded_tensor(
        torch.ones(3, 2), rank, RANKS, 1, dist.group.WORLD, torch.device("cpu")
    )
    for weights, moments in [
        ({"w": rows, "buffer": torch.ones(1)}, [rows]),
        (dict.fromkeys(["a", "b", "h.0.w"], sharded), [torch.ones(6), torch.ones(3)]),
    ]:
        kinds = {"model": weights, "optim": adam(moments)}
        kinds["extra_state"] = {"lr_scheduler": {"last_epoch": 2}}
        yield {f"{kind}_world_size_{RANKS}_rank_{rank}.pt": legacy(v) for kind, v in kinds.items()}


def rank_seeds():
    by_rank = []
    for rank in range(RANKS):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # ShardedTensor
                by_rank.append(list(files_of_rank(rank)))
        finally:
            dist.destroy_process_group()
    for first, second in zip(*by_rank, strict=True):
        yield first | second

    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 2)
    config = sizes | {"model_type": "olmo", "num_hidden_layers": 1, "num_attention_heads": 2}
    layer = [f"self_attn.{name}" for name in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    names = ["model.embed_tokens", *(f"model.layers.0.{name}_proj" for name in layer), "lm_head"]
    weights = {f"{name}.weight": torch.ones(2, 2) for name in names}
    model = {"config.json": json.dumps(config).encode(), "pytorch_model.bin": legacy(weights)}
    state = adam(weights.values())
    yield model | {"optimizer.pt": legacy(state), "trainer_state.json": b'{"global_step":2}'}
    index = {"metadata": {"param_groups": "groups.bin"}, "weight_map": {"0": "state.bin"}}
    yield {f"modeling/{name}": data for name, data in model.items()} | {
        "optimizer/pytorch_optim.bin.index.json": json.dumps(index).encode(),
        "optimizer/groups.bin": legacy(state["param_groups"]),
        "optimizer/state.bin": legacy(state["state"]),
    }
    yield {"config.json": model["config.json"], "hf_model_0001_0.pt": legacy(weights)}
    for save in megatron_seeds.saves():
        config = {"config.json": json.dumps(megatron_seeds.CONFIG).encode()}
        yield config | {name: legacy(value) for name, value in save.items()}
