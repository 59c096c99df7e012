"""Fine-tunes a model under DeepSpeed ZeRO-3. Each rank loads and saves only its share.

torchrun --nproc-per-node 2 examples/deepspeed_zero3.py FOLDER [RUN [STEPS]]

FOLDER has a config.json, and weights that coloshard reads, whole or sharded on any mesh. If RUN has
a saved step, training resumes from the latest, on any number of ranks.
"""

import sys

import deepspeed
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

import coloshard

SETTINGS = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 5_000_000},
}


def main(source: str, run: str = "run", steps: str = "2") -> None:
    deepspeed.init_distributed()  # NCCL if there is a GPU, else gloo

    config = AutoConfig.from_pretrained(source)
    with deepspeed.zero.Init(config_dict_or_path=SETTINGS), no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.tie_weights()  # which no_init_weights skips too

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=SETTINGS)
    resumed = coloshard.materialize(engine, source, optimizer=optimizer, resume=run)

    tokens = torch.arange(32, device=engine.device)[None]  # in place of your data
    for step in range(resumed.step + 1, int(steps) + 1):
        loss = engine(tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        coloshard.save(engine, f"{run}/step-{step}", background=True)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
