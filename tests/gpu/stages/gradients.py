"""Every tensor's gradient at real widths, head sizes and lengths, against PyTorch's in fp32.

After one step without clipping, Adam's first moment is the gradient times 1 - beta1.
"""

import torch

import coloshard
from stages import host, large_models
from stages.large_models import Work

# The last is the most that a gradient may differ by, relative to its norm. In OPT, rounding moves
# some values across ReLU's corner.
CASES = [
    (Work("llama-1b-cut", 2, 2048, 1), "fp32", 1e-4),
    (Work("llama-1b-cut", 1, 8192, 1), "bf16", 3e-2),
    (Work("llama-7b-cut", 2, 2048, 1), "bf16", 3e-2),
    (Work("opt-1.3b-cut", 2, 2048, 1), "fp16", 6e-2),
]


def errors_of(work: Work, precision: str) -> dict[str, float]:
    (batch,) = work.write_batches()
    work.colotrain(f"--precision {precision} --clip 0 --loss-scale 1024")
    model = large_models.load(work.model, torch.float32)
    large_models.loss_of(model, batch).backward()
    errors = {}
    with coloshard.open("run", framework="torch") as step:
        for name, weight in model.named_parameters():
            if not name.endswith("k_proj.bias"):  # its gradient is zero, but for rounding
                moment = step[name].read(role="exp_avg").to(weight.device)
                ours = moment / (1 - work.recipe().betas[0])
                errors[name] = ((ours - weight.grad).norm() / weight.grad.norm()).item()
    return errors


def main() -> None:
    for work, precision, tolerance in CASES:
        large_models.release_memory()
        with host.attempt(f"{work}, {precision}"):
            errors = errors_of(work, precision)
            print(errors)
            verdict = "passed" if all(it <= tolerance for it in errors.values()) else "FAILED"
            detail = f"at most {max(errors.values()):.1e} of {tolerance:.0e}"
            host.add_row(f"{work}, {precision}", verdict, detail)
