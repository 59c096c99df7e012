"""The ranks that megatron_core.launch starts. megatron.training is not in the wheel, so the steps
and the saves here follow its source, with Megatron-Core's own optimizers and checkpoints."""

from support.trainers.megatron_cpu import IS_OLD, OnTheCpu  # isort: skip

import argparse
import dataclasses
import datetime
import functools
import gc
import itertools
import multiprocessing
import os
import pickle
import sys
import traceback
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
import transformers
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, distrib_optimizer, get_megatron_optimizer

from support import reference
from support.data import NO_TARGET
from support.trainers import megatron_model
from support.trainers.megatron_core import PROMPT, Result

TRACKER = "latest_checkpointed_iteration.txt"
if IS_OLD:  # It calls for Transformer Engine even where there is nothing to quantize.
    distrib_optimizer.quantize_param_shard = lambda *args: None
    numpy.product = numpy.prod  # which NumPy has since removed


def make_optimizer(model, job):
    recipe, is_distributed = job.recipe, job.optimizer != "plain"
    wrapped = DistributedDataParallel(
        model.config,
        DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=is_distributed
        ),
        model,
    )
    config = OptimizerConfig(
        lr=recipe.lr,
        min_lr=0.0,
        weight_decay=recipe.weight_decay,
        adam_beta1=recipe.betas[0],
        adam_beta2=recipe.betas[1],
        adam_eps=recipe.eps,
        clip_grad=recipe.clip,
        bf16=job.bf16,
        params_dtype=model.config.params_dtype,
        use_distributed_optimizer=is_distributed,
    )
    return wrapped, get_megatron_optimizer(config, [wrapped])


def forward(model, inputs):
    """Gives what this stage has received, and its logits or what it has sent on."""
    rows, length = inputs.shape
    received = None
    if not model.pre_process:
        received = torch.empty(
            length, rows, model.config.hidden_size, dtype=model.config.params_dtype
        )
        dist.recv(received, parallel_state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(received.requires_grad_())
    mask = torch.ones(1, 1, length, length).triu(1).bool()
    output = model(inputs, torch.arange(length).expand(rows, -1), mask)
    if not model.post_process:
        dist.send(
            output.detach().contiguous(), parallel_state.get_pipeline_model_parallel_next_rank()
        )
    return received, output


def from_last_stage(value):
    values = [value]
    dist.broadcast_object_list(values, dist.get_world_size() - 1)
    return values[0]


def step(wrapped, optimizer, batch, hub, recipe):
    model, dp = wrapped.module, parallel_state.get_data_parallel_group()
    inputs, targets = map(torch.tensor, zip(*batch[dp.rank() :: dp.size()], strict=True))
    wrapped.zero_grad_buffer()
    optimizer.zero_grad()
    received, output = forward(model, inputs)
    loss = torch.zeros(())
    if model.post_process:
        logits = output[..., : hub.vocab_size].flatten(0, 1).float()
        loss = torch.nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=NO_TARGET)
        loss.backward()
    else:
        gradient = torch.empty(output.shape, dtype=output.dtype)
        dist.recv(gradient, parallel_state.get_pipeline_model_parallel_next_rank())
        output.backward(gradient)
    if received is not None:
        dist.send(
            received.grad.contiguous(), parallel_state.get_pipeline_model_parallel_prev_rank()
        )
    finalize_model_grads([wrapped])
    for group in optimizer.param_groups:  # as Megatron's scheduler does
        group |= {"lr": recipe.lr, "weight_decay": recipe.weight_decay * group["wd_mult"]}
    optimizer.step()
    loss = loss.detach() / dp.size()
    dist.all_reduce(loss, group=dp)
    return from_last_stage(loss.item())


def sharded_state(model, optimizer, metadata, is_loading=False):
    state = {"model": model.sharded_state_dict(metadata=dict(metadata))}
    if optimizer:
        sharding = metadata.get("distrib_optim_sharding_type")
        options = {"sharding_type": sharding} if IS_OLD else {"metadata": metadata}
        state["optimizer"] = optimizer.sharded_state_dict(state, is_loading, **options)
    return state


def resume(job, model, optimizer):
    root = job.resume
    name = Path(root, TRACKER).read_text().strip()
    folder = f"{root}/{name if name == 'release' else f'iter_{int(name):07}'}"
    metadata = {} if IS_OLD else dist_checkpointing.load_content_metadata(folder) or {}
    optimizers = getattr(optimizer, "chained_optimizers", [optimizer]) if optimizer else []
    for inner in optimizers:  # PyTorch's Adam has no state before its first step
        for parameter in inner.get_parameters():
            inner.optimizer.state[parameter] = {
                "step": torch.tensor(999.0),
                "exp_avg": torch.full_like(parameter, torch.nan),
                "exp_avg_sq": torch.full_like(parameter, torch.nan),
            }
    state = dist_checkpointing.load(sharded_state(model, optimizer, metadata, True), folder)
    model.load_state_dict(state["model"])
    if job.optimizer == "plain":  # Transformer Engine's Adam would take its step from the groups
        adam = state["optimizer"].get("optimizer", state["optimizer"])
        adam["state"].setdefault("common_step", adam["param_groups"][0].get("step"))
    if optimizer:
        optimizer.load_state_dict(state["optimizer"])
    for inner in optimizers:  # Megatron gives all one tensor, which PyTorch's Adam would count up
        for own in inner.optimizer.state.values():  # for each of them.
            own["step"] = own["step"].clone()
    return 0 if name == "release" else state["iteration"]


def save(job, model, optimizer, hub, iteration):
    metadata = dict(job.metadata)
    if job.optimizer not in (None, "plain"):
        metadata["distrib_optim_sharding_type"] = job.optimizer
    config = {f.name: getattr(model.config, f.name) for f in dataclasses.fields(model.config)}
    args = argparse.Namespace(
        **{key: value for key, value in config.items() if isinstance(value, int | float | str)}
        | {"group_query_attention": True, "make_vocab_size_divisible_by": 128}
        | {"position_embedding_type": "rope", "rotary_base": hub.rope_parameters["rope_theta"]}
    )
    state = sharded_state(model, optimizer, metadata)
    state |= {"args": args, "iteration": iteration, "checkpoint_version": 3.0}
    folder = Path(job.save, f"iter_{iteration:07}")
    folder.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(
        state, str(folder), **({} if IS_OLD else {"content_metadata": metadata})
    )
    if dist.get_rank() == 0:
        Path(job.save, TRACKER).write_text(str(iteration))


def do(job):
    parallel_state.initialize_model_parallel(job.tp, job.pp, expert_model_parallel_size=job.ep)
    model, hub = megatron_model.build(job)
    wrapped, optimizer = make_optimizer(model, job) if job.optimizer else (None, None)
    iteration = resume(job, model, optimizer) if job.resume else 0
    with torch.no_grad():
        logits = forward(model.eval(), torch.tensor(PROMPT))[1][..., : hub.vocab_size].float()
    losses = [step(wrapped, optimizer, batch, hub, job.recipe) for batch in job.batches]
    if job.save:
        save(job, model, optimizer, hub, iteration + len(losses))
    result = Result(from_last_stage(logits.numpy()), losses, iteration + len(losses))
    parallel_state.destroy_model_parallel()
    return result


def run_rank(jobs, stem, rank, ranks):
    dist.init_process_group(
        "gloo", f"file://{stem}.meeting", datetime.timedelta(seconds=120), ranks, rank
    )
    with OnTheCpu():
        results = {number: do(job) for number, job in jobs.items()}
    if rank == 0:
        Path(stem).write_bytes(pickle.dumps(results))
    dist.barrier()


def run_ranks(jobs, stem, ranks):
    for rank in range(ranks):
        if os.fork() == 0:
            code = 1
            try:
                run_rank(jobs, stem, rank, ranks)
                code = 0
            except BaseException:
                traceback.print_exc()
            for child in multiprocessing.active_children():  # the old release leaves a manager
                child.terminate()
            os._exit(code)
    if any([os.wait()[1] for _ in range(ranks)]):
        sys.exit(1)
    return pickle.loads(Path(stem).read_bytes())


def main(folder, usual_ranks):
    jobs, results = pickle.loads(Path(folder, "jobs").read_bytes()), {}
    transformers.logging.disable_progress_bar()
    reference.load = functools.cache(reference.load)  # What is done before the fork is done once.
    for job in jobs:
        reference.load(job.model)
    gc.freeze()
    for ranks, group in itertools.groupby(enumerate(jobs), lambda it: it[1].ranks or usual_ranks):
        results |= run_ranks(dict(group), f"{folder}/from-{len(results)}", ranks)
    Path(folder, "results").write_bytes(pickle.dumps(list(results.values())))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
