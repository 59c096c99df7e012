"""bf16 training, beside PyTorch's autocast, fused attention and fused AdamW."""

import torch

from stages import host, large_models
from stages.large_models import Steps, Work
from stages.timing import seconds

WORKS = [Work("opt-1.3b", 4, 2048, 6), Work("llama-1b", 4, 2048, 6), Work("llama-1b", 1, 8192, 6)]


def pytorch(work: Work, batches: torch.Tensor) -> Steps:
    model = large_models.load(work.model, torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), large_models.LR, weight_decay=0, fused=True)
    losses = []

    def step() -> None:
        with torch.autocast(host.TORCH_DEVICE, torch.bfloat16):
            loss = large_models.loss_of(model, batches[len(losses)])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    return work.summarize(losses, [seconds(step) for _ in batches])


def main() -> None:
    for work in WORKS[:2] if host.REHEARSAL else WORKS:
        large_models.release_memory()
        with host.attempt(str(work)):
            batches = work.write_batches()
            ours = work.colotrain("--no-save")
            theirs = pytorch(work, batches)
            ratio = ours.tokens_per_s / theirs.tokens_per_s
            figure = f"{ours.tokens_per_s:.0f} tokens/s, {ratio:.2f} of {theirs.tokens_per_s:.0f}"
            host.add_figure(f"{work}; target: PyTorch, not compiled", figure, ratio > 1)
            large_models.check_losses(work, ours, theirs)
