"""Trains a part of each named model with DeepSpeed on two CPU ranks, and saves only that part."""

import gc
import os
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.tiny import tiny_model  # noqa: E402

RANKS = 2


class Case(NamedTuple):
    stage: int
    trained: str  # what the names of the trained parameters contain
    model_type: str = "llama"
    tied: bool = False


CASES = {
    "layer": Case(2, "layers.1."),
    "tied-trained": Case(2, "embed_tokens", tied=True),
    "tied-frozen": Case(3, "layers.1.", tied=True),
    "wrapped": Case(3, "layers.0.mlp"),
    "experts": Case(2, "layers.1.mlp", "mixtral"),
    "lora": Case(3, "lora_"),
}


class Wrapper(torch.nn.Module):
    """Holds the model in an attribute, as a LightningModule does."""

    def __init__(self, model):
        super().__init__()
        self.net = model

    def forward(self, **inputs):
        return self.net(**inputs)


def build(name, case):
    model = tiny_model(case.model_type, tie_word_embeddings=case.tied)
    if name == "lora":
        settings = {"r": 3, "lora_alpha": 7, "init_lora_weights": False}
        return get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], **settings))
    return model


def save_references(name, case, state):
    model = build(name, case)
    model.load_state_dict(state)
    if name == "lora":
        model.save_pretrained("lora/adapter")
        model.peft_config["default"].save_pretrained("lora/run")  # as the Trainer does
        model = model.merge_and_unload()
    model.save_pretrained(f"{name}/trained")
    tiny_model(case.model_type, tie_word_embeddings=case.tied).save_pretrained(f"{name}/base")


def train(name, case):
    model = build(name, case)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(case.trained in key)
    buckets = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    engine = deepspeed.initialize(
        model=Wrapper(model) if name == "wrapped" else model,
        optimizer=torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2),
        config={
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": {"stage": case.stage, **buckets},
        },
    )[0]
    ids = torch.arange(1, 10)[None]
    engine.backward(engine(input_ids=ids, labels=ids).loss)
    engine.step()
    engine.save_checkpoint(f"{name}/run", exclude_frozen_parameters=True)
    with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=case.stage == 3):
        state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    engine.destroy()
    return state


def run_rank(rank, names):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    meeting = Path("meeting").resolve().as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=RANKS)
    states = {name: train(name, CASES[name]) for name in names}
    dist.barrier()
    for name in names if rank == 0 else []:
        save_references(name, CASES[name], states[name])


if __name__ == "__main__":
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1")
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # so that it compiles nothing
    gc.freeze()  # DeepSpeed collects garbage at every turn, and would walk all the imports
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1:],), RANKS, start_method="fork")
