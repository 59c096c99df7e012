"""Trains a tiny tied Llama under FSDP2, and saves it with PyTorch Distributed Checkpoint.

Usage: make_dcp.py FOLDER. One launch of three ranks writes every checkpoint of test_dcp_reader.py.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import LlamaForCausalLM

STEPS = 3
# No size divides by 3, and the vocabulary does not by 2.
CONFIG = transformers.LlamaConfig(
    vocab_size=101,
    hidden_size=20,
    intermediate_size=35,
    num_hidden_layers=1,
    num_attention_heads=2,
    tie_word_embeddings=True,
    architectures=["LlamaForCausalLM"],
)


def trained(mesh):
    torch.manual_seed(0)
    model = fully_shard(LlamaForCausalLM(CONFIG), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        tokens = torch.randint(CONFIG.vocab_size, (2, 8))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def save_all(folder, group):
    def save(name, state, writer=dcp.FileSystemWriter, **options):
        dcp.save(state, storage_writer=writer(str(folder / name), **options), process_group=group)

    mesh = DeviceMesh.from_group(group, "cpu")
    model, optimizer = trained(mesh)
    weights, adam = get_state_dict(model, optimizer)
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    titan = {
        "optimizer": get_optimizer_state_dict(model, optimizer, options=flat),
        "train_state": {"step": torch.tensor(STEPS)},
    }
    save("plain", {"model": weights, "optimizer": adam, "epoch": 1})
    save("app", {"app": {"model": weights, "optim": adam}}, thread_count=2)
    save("titan", weights | titan)
    save("accelerate/pytorch_model_fsdp_0", {"model": weights})
    save("accelerate/optimizer_0", {"optimizer": adam})
    del weights["lm_head.weight"]  # safetensors refuses shared storage
    tensors_only = {"model": weights, "optimizer": {"state": adam["state"]}}
    save("safetensors", tensors_only, dcp.HuggingFaceStorageWriter, save_distributed=True)

    odd = {
        "columns": distribute_tensor(torch.randn(5, 7).bfloat16(), mesh, [Shard(1)]),
        "middle": distribute_tensor(torch.randn(2, 5, 3), mesh, [Shard(1)]),
        "one_row": distribute_tensor(torch.randn(1, 4), mesh, [Shard(0)]),
        "transposed": torch.randn(3, 5).t(),
        "scalar": torch.tensor(2.5),
    }
    save("odd", odd)
    dcp.save(odd, checkpoint_id=folder / "by-rank", process_group=group, use_collectives=False)
    if dist.get_rank() == 0:
        for name in ["plain", "odd"]:
            dcp_to_torch_save(folder / name, folder / f"{name}.pt")
        for name in ["plain", "app", "titan", "accelerate", "safetensors"]:
            CONFIG.save_pretrained(folder / name)


def run_rank(rank, root):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{root}/rendezvous", rank=rank, world_size=3)
    for size in [2, 3]:
        group = dist.new_group(range(size))
        if rank < size:
            save_all(root / str(size), group)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    root = Path(sys.argv[1]).resolve()
    torch.multiprocessing.start_processes(run_rank, (root,), nprocs=3, start_method="fork")
