"""The four ranks of `load.py --shares`, which load a source into each kind of shard.

Usage: share_ranks.py load MODEL SOURCE
       share_ranks.py save MODEL SOURCE     where SOURCE ends in .pt, dcp or zero3
"""

import functools
import gc
import importlib
import json
import os
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import OPTConfig, OPTForCausalLM
from transformers.initialization import no_init_weights

import coloshard
import measure

RANKS = 4
ZERO3 = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 1 << 20, "sub_group_size": 1 << 26},
}


@functools.cache
def deepspeed() -> Any:
    os.environ["DS_ACCELERATOR"] = "cpu"
    module = importlib.import_module("deepspeed")
    module.ops.__compatible_ops__.clear()  # so that it compiles nothing
    gc.freeze()  # it collects garbage at every turn, and would walk all the imports
    return module


def hollow(config: OPTConfig, dtype: torch.dtype, dp: int, tp: int) -> Any:
    mesh = dist.init_device_mesh("cpu", (dp, tp), mesh_dim_names=("dp", "tp"))
    with torch.device("meta"):
        model = OPTForCausalLM._from_config(config, dtype=dtype)
    layers = model.model.decoder.layers
    plan: dict[str, Any] = {f"self_attn.{it}_proj": ColwiseParallel() for it in "qkv"}
    plan |= {"fc1": ColwiseParallel(), "fc2": RowwiseParallel()}
    plan |= {"self_attn.out_proj": RowwiseParallel()}
    for layer in layers if tp > 1 else []:
        parallelize_module(layer, mesh["tp"], plan)
    for module in [*layers, model] if dp > 1 else []:
        fully_shard(module, mesh=mesh["dp"])
    return model


def partitioned(config: OPTConfig, dtype: torch.dtype) -> Any:
    with deepspeed().zero.Init(config_dict_or_path=ZERO3, dtype=dtype), no_init_weights():
        model = OPTForCausalLM._from_config(config, dtype=dtype)
    model.tie_weights()
    return model


TARGETS = {
    "FSDP2": lambda config, dtype: hollow(config, dtype, 4, 1),
    "tp": lambda config, dtype: hollow(config, dtype, 1, 4),
    "FSDP2 x tp": lambda config, dtype: hollow(config, dtype, 2, 2),
    "ZeRO-3": partitioned,
}


def save(folder: Path, output: Path) -> None:
    config = OPTConfig.from_pretrained(folder)
    if output.suffix == ".pt":
        if dist.get_rank() == 0:
            whole = OPTForCausalLM.from_pretrained(folder, dtype=torch.float16)
            torch.save(whole.state_dict(), output)
    elif output.name == "dcp":
        coloshard.materialize(model := TARGETS["FSDP2"](config, torch.float16), folder)
        dcp.save({"model": model.state_dict()}, checkpoint_id=output)
    else:
        coloshard.materialize(model := partitioned(config, torch.float32), folder)
        optimizer = torch.optim.AdamW(model.parameters())
        engine = deepspeed().initialize(model=model, optimizer=optimizer, config=ZERO3)[0]
        engine.save_checkpoint(str(output))


def checksum_of(model: Any) -> int:
    checksum = 0
    for it in model.parameters():
        local = it.to_local() if isinstance(it, DTensor) else getattr(it, "ds_tensor", it)
        checksum = zlib.crc32(local.detach().half().contiguous().numpy(), checksum)
    return checksum


def load_into(model: Any, source: Path) -> dict[str, float]:
    dist.barrier()
    idle, before, begun = measure.own_memory("VmRSS"), measure.own_reads(), time.perf_counter()
    measure.restart_peak()
    share = coloshard.materialize(model, source).bytes
    return {
        "seconds": time.perf_counter() - begun,
        "cost": (measure.own_reads() - before) / share,
        "excess": measure.own_memory("VmHWM") - idle - share,
        "checksum": checksum_of(model),
    }


def load(folder: Path, source: Path) -> None:
    # ZeRO-3 saves only fp32 values, so its share is counted in those.
    dtype = torch.float32 if source.name == "zero3" else torch.float16
    config, results = OPTConfig.from_pretrained(folder), {}
    for name, build in TARGETS.items():
        results[name] = ranks = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, load_into(build(config, dtype), source))
        gc.collect()
    if dist.get_rank() == 0:
        print(json.dumps(results), flush=True)


def run_rank(rank: int, meeting: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=RANKS)
    {"load": load, "save": save}[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
    dist.barrier()


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1")
    importlib.import_module("coloshard._loading._materialize")  # imports are reads too
    deepspeed()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (Path(scratch, "meeting").as_uri(),)
        torch.multiprocessing.start_processes(run_rank, arguments, RANKS, start_method="fork")
