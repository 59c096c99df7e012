"""GPU ranks take the steps that one CPU rank takes, and a resumed run repeats them exactly."""

from stages import host
from support import parity
from support.command import metrics, run
from support.reference import Recipe

RECIPE = Recipe(steps=4, global_batch=4, dropout=0.1)
CASES = [
    (1, "llama", "bf16", "--mesh 1 --offload disk"),
    (2, "gpt2", "fp16", "--mesh 2 --offload cpu"),
    (4, "mistral", "fp32", "--mesh 2x2 --recompute"),
    (4, "llama", "bf16", "--mesh 1x4"),
]


def main() -> None:
    parity.write_tokens()
    for number, (ranks, variant, precision, options) in enumerate(CASES):
        subject = f"{variant} {precision} {options}"
        shared = f"--precision {precision} --loss-scale 1024"
        line = [parity.job(), RECIPE.flags(), shared, options, host.ON_GPUS]
        with host.check(subject):
            parity.save_model(variant)
            expected = parity.colotrain(RECIPE, shared, host.HOST_MEMORY)
            host.on_ranks(ranks, "colotrain", *line, f"--save-every 2 --out whole-{number}")
            parity.assert_steps_match(metrics(f"whole-{number}"), expected, precision)
        if ranks <= 2:
            with host.check(f"{subject}, resumed"):
                resuming = f"--resume whole-{number}/step-2 --out resumed-{number}"
                host.on_ranks(ranks, "colotrain", *line, resuming)
                run(f"diff whole-{number}/step-4 resumed-{number}/step-4")
