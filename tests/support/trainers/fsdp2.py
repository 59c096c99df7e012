"""A transformers model and AdamW under FSDP2 on the CPU, saved and loaded as PyTorch's recipe does.

outcomes = run_jobs({"resumed": Job("model", resume="converted", batches=batches)}, ranks=2)
"""

import pickle
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
import transformers
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Job:
    """Each batch is a pair of tensors, inputs and targets, and every rank trains on all of it."""

    model: str  # a Hub folder; with `resume`, only its config counts
    resume: str | None = None
    batches: list = field(default_factory=list)
    save: str | None = None
    adam: dict = field(default_factory=dict)  # AdamW's arguments, which a checkpoint replaces
    spares_vectors: bool = False  # they are a second group, without weight decay
    clip: float = float("inf")
    has_optimizer: bool = True  # in the checkpoint to resume from
    has_scheduler: bool = False


class Outcome(NamedTuple):
    start: dict  # {"model": ..., "optimizer": ...} before the first step, in whole tensors
    losses: list


def _whole(value):
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
    return value


def _poison(value):
    """dcp.load leaves as it is whatever the checkpoint's chunks do not cover."""
    if isinstance(value, dict):
        for item in value.values():
            _poison(item)
    elif isinstance(value, torch.Tensor) and value.is_floating_point():
        value.detach().fill_(float("nan"))


def _state(model, optimizer):
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


def _resume(job, model, optimizer):
    state = (
        _state(model, optimizer) if job.has_optimizer else {"model": get_model_state_dict(model)}
    )
    _poison(state)
    dcp.load(state, checkpoint_id=job.resume)
    if job.has_optimizer:
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    else:
        set_model_state_dict(model, state["model"])


def _build(job, mesh):
    config = transformers.AutoConfig.from_pretrained(job.model)
    is_multimodal = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText
    auto = auto if is_multimodal else transformers.AutoModelForCausalLM
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if job.resume:
        model = auto.from_config(config, **options)
    else:
        model = auto.from_pretrained(job.model, **options)
    parameters = list(fully_shard(model.eval(), mesh=mesh).parameters())
    groups = [
        {"params": [p for p in parameters if p.ndim >= 2]},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0},
    ]
    return model, torch.optim.AdamW(groups if job.spares_vectors else parameters, **job.adam)


def _run(job, mesh):
    model, optimizer = _build(job, mesh)
    if job.has_scheduler:
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    if job.resume:
        _resume(job, model, optimizer)
    # get_state_dict would take a step to give a new optimizer its state.
    start = _state(model, optimizer) if optimizer.state else {"model": get_model_state_dict(model)}
    outcome = Outcome(_whole(start), [])
    for inputs, targets in job.batches:
        logits = model(inputs, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip)
        optimizer.step()
        optimizer.zero_grad()
        outcome.losses.append(loss.item())
    if job.save:
        dcp.save(_state(model, optimizer), checkpoint_id=job.save)
    return outcome


def _rank(rank, ranks, folder):
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    jobs = pickle.loads(Path(folder, "jobs").read_bytes())
    outcomes = {name: _run(job, mesh) for name, job in jobs.items()}
    if rank == 0:
        Path(folder, "outcomes").write_bytes(pickle.dumps(outcomes))
    dist.destroy_process_group()


def run_jobs(jobs, ranks):
    """Runs the jobs in order, in one launch, and gives their outcomes by the same names."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "jobs").write_bytes(pickle.dumps(jobs))
        torch.multiprocessing.spawn(_rank, (ranks, folder), ranks)
        return pickle.loads(Path(folder, "outcomes").read_bytes())
