"""Trains with DeepSpeed and FSDP2 on the CPU, and leaves their checkpoints in the current folder.

Each of `ZERO_CASES` becomes NAME/, with DeepSpeed's own view of the state in NAME.safetensors and
what its zero_to_fp32.py makes of it in NAME.fp32/. Each of `RUNS` trains a language model, saves
NAME/ half way, and records every step's loss in NAME.json.
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import parity, reference  # noqa: E402
from support.trainers import deepspeed as driver  # noqa: E402

RECIPE = reference.Recipe(steps=6, global_batch=12)
SAVED_STEP = 3


class Case(NamedTuple):
    stage: int | None  # None is FSDP2
    ranks: int
    precision: str
    model: str = "oddities"
    zero: dict = {}  # more of DeepSpeed's settings
    config: dict = {}


ZERO_CASES = {
    f"zero{stage}-{ranks}-{precision}": Case(stage, ranks, precision)
    for stage in [1, 2, 3]
    for ranks, precision in [(2, "fp32"), (3, "bf16"), (2 + stage % 2, "fp16")]
} | {
    "round-robin": Case(2, 3, "fp32", zero={"round_robin_gradients": True}),
    "aligned": Case(2, 3, "bf16", zero={"parameter_alignment": True}),
    "elastic": Case(2, 2, "bf16", zero={"elastic_checkpoint": True}),
    "sub-groups": Case(3, 2, "bf16", zero={"sub_group_size": 40}),
    "bf16-optimizer": Case(1, 2, "bf16", config={"data_types": {"grad_accum_dtype": "fp32"}}),
}
# Each becomes NAME/, with the module's own state dict in NAME.safetensors.
BF16_STATES = {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
UNUSUAL_CASES = {
    "stage-0": Case(0, 2, "bf16"),
    "bf16-masters": Case(2, 2, "bf16", config={"bf16": {"enabled": True, **BF16_STATES}}),
    "frozen-left-out": Case(2, 2, "bf16"),
    "none-frozen": Case(2, 2, "fp32", "llama"),
}
RUNS = {
    "gpt2-zero3": Case(3, 3, "fp32", "gpt2", zero={"sub_group_size": 5000}),
    "llama-zero2": Case(2, 2, "fp32", "llama"),
    "llama-zero1-fp16": Case(1, 2, "fp16", "llama"),
    "gpt2-fsdp2": Case(None, 3, "fp32", "gpt2"),
}


class Oddities(torch.nn.Module):
    """Sizes that no rank count divides, a tie, a frozen layer, buffers, and a parameter that is
    smaller than the rank count."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(13, 7)
        self.frozen = torch.nn.Linear(7, 11).requires_grad_(False)
        self.middle = torch.nn.Linear(11, 7)
        self.head = torch.nn.Linear(7, 13, bias=False)
        self.head.weight = self.embedding.weight
        self.gain = torch.nn.Parameter(torch.tensor(1.5))
        self.register_buffer("shift", torch.randn(3, 7).t()[:, 1:])
        self.register_buffer("counts", torch.arange(5) + 2**40)

    def forward(self, ids):
        hidden = self.middle(self.frozen(self.embedding(ids)).tanh())
        hidden = hidden + self.shift[:, 0].to(hidden.dtype)
        return torch.nn.functional.cross_entropy((self.head(hidden) * self.gain).float(), ids)


def start_engine(model, case):
    return driver.start_engine(model, driver.adamw(model, RECIPE), RECIPE, case)


def make_zero_case(name, case):
    torch.manual_seed(0)
    engine = start_engine(Oddities(), case)
    for step in range(1, SAVED_STEP + 1):
        engine.backward(engine(torch.arange(step, step + 9 + dist.get_rank()) % 13))
        engine.step()
        if step >= SAVED_STEP - 1:
            engine.save_checkpoint(name)
    state = driver.full_state(engine)
    if dist.get_rank() == 0:
        save_file(state, f"{name}.safetensors")
        if name != "bf16-optimizer":  # which the script does not know
            zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(name, f"{name}.fp32")
    engine.destroy()


def make_unusual_case(name, case):
    torch.manual_seed(0)
    is_llama = case.model == "llama"
    engine = start_engine(reference.load("llama", dropout=0) if is_llama else Oddities(), case)
    ids = torch.arange(9)
    engine.backward(engine(ids[None], labels=ids[None]).loss if is_llama else engine(ids))
    engine.step()
    engine.save_checkpoint(name, exclude_frozen_parameters="frozen" in name)
    if dist.get_rank() == 0:
        state = engine.module.state_dict()
        save_file({k: v.clone().contiguous() for k, v in state.items()}, f"{name}.safetensors")
    engine.destroy()


def deepspeed_trainer(model, case):
    engine = start_engine(model, case)

    def update(loss):
        engine.backward(loss)
        engine.step()

    return engine, update, engine.save_checkpoint


def fsdp2_trainer(model, case):
    mesh = dist.init_device_mesh("cpu", (case.ranks,))
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh)
    optimizer = driver.adamw(fully_shard(model, mesh=mesh), RECIPE)

    def update(loss):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), RECIPE.clip)
        optimizer.step()
        optimizer.zero_grad()

    def save(folder):
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)

    return model, update, save


def make_run(name, case, samples):
    trainer = deepspeed_trainer if case.stage else fsdp2_trainer
    model = reference.load(case.model, dropout=0).train()
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits.float())
    model, update, save = trainer(model, case)
    losses = []
    for step in range(1, RECIPE.steps + 1):
        batch = samples[(step - 1) * RECIPE.global_batch : step * RECIPE.global_batch]
        loss = reference.mean_loss(model, batch[dist.get_rank() :: case.ranks])
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / case.ranks)
        overflows = case.precision == "fp16" and step == 1  # so that a skipped step is saved
        update(loss * 1e9 if overflows else loss)
        if step == SAVED_STEP:
            save(name)
    if dist.get_rank() == 0:
        Path(f"{name}.json").write_text(json.dumps(losses))


def run_rank(ranks, samples):
    for name, case in ZERO_CASES.items():
        if case.ranks == ranks:
            make_zero_case(name, case)
    for name, case in UNUSUAL_CASES.items():
        if case.ranks == ranks:
            make_unusual_case(name, case)
    for name, case in RUNS.items():
        if case.ranks == ranks:
            make_run(name, case, samples)


if __name__ == "__main__":
    driver.import_deepspeed()
    import torch.distributed.checkpoint as dcp
    from deepspeed.utils import zero_to_fp32
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    for variant in ["gpt2", "llama"]:
        parity.save_model(variant, variant)
    tokens = parity.write_tokens()
    for count in [2, 3]:
        driver.on_ranks(count, run_rank, count, tokens)
