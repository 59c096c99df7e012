"""Fine-tunes a model under FSDP2. Each rank loads and saves only its share.

torchrun --nproc-per-node 2 examples/fsdp2.py FOLDER [RUN [STEPS]]

FOLDER has a config.json, and weights that coloshard reads, whole or sharded on any mesh. If RUN has
a saved step, training resumes from the latest, on any number of ranks.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import coloshard


def main(source: str, run: str = "run", steps: str = "2") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = dist.init_device_mesh(device, (dist.get_world_size(),))

    config = AutoConfig.from_pretrained(source)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:  # the transformer's blocks
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)
    resumed = coloshard.materialize(model, source, optimizer=optimizer, resume=run)
    if resumed.step:
        scheduler.load_state_dict(resumed.state["scheduler"])

    tokens = torch.arange(32, device=device)[None]  # in place of your data
    for step in range(resumed.step + 1, int(steps) + 1):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        path, state = f"{run}/step-{step}", {"scheduler": scheduler.state_dict()}
        coloshard.save(model, path, optimizer=optimizer, step=step, state=state, background=True)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
