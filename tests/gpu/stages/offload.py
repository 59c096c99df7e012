"""Full 6.7B steps on one GPU with offload, beside PyTorch with AdamW's state on the host."""

import os

import torch

from stages import host, large_models
from stages.large_models import Steps, Work
from stages.timing import seconds

WORK = Work("opt-6.7b", batch=4, seq_len=2048, steps=3)
# What an H100 has free, so that a larger GPU offloads too.
OPTIONS = "--offload auto --device-memory 76GiB --recompute"


def pytorch(batches: torch.Tensor) -> Steps:
    """One gradient at a time visits the host, which so holds 12 bytes a parameter."""
    model = large_models.load(WORK.model, torch.bfloat16)
    model.gradient_checkpointing_enable()
    torch.set_num_threads(1 if host.REHEARSAL else len(os.sched_getaffinity(0)))
    masters = {weight: weight.detach().float().cpu() for weight in model.parameters()}
    optimizer = torch.optim.AdamW(masters.values(), large_models.LR, weight_decay=0, fused=True)
    staging = torch.empty(max(map(torch.numel, masters)), pin_memory=not host.REHEARSAL)
    losses = []

    def step() -> None:
        loss = large_models.loss_of(model, batches[len(losses)])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for weight, master in masters.items():
            staged = staging[: master.numel()].view_as(master)
            master.grad = staged.copy_(weight.grad.float())
            optimizer.step()
            master.grad = weight.grad = None
            weight.data.copy_(staged.copy_(master).to(weight.device))
        losses.append(loss.item())

    return WORK.summarize(losses, [seconds(step) for _ in batches])


def main() -> None:
    batches = WORK.write_batches()
    ours = WORK.colotrain(f"{OPTIONS} --no-save")
    host.add_figure("6.7B with offload; target: a step", f"{ours.tokens_per_s:.0f} tokens/s", True)
    theirs = pytorch(batches[:2])
    host.add_figure("PyTorch, with AdamW on the host", f"{theirs.tokens_per_s:.0f} tokens/s")
    large_models.check_losses(WORK, ours, theirs)
