"""A published model goes to several GPU ranks with the CPU's bytes, and trains from those shards
with the CPU's losses."""

import os
from pathlib import Path

from stages import host, large_models
from support import parity
from support.command import metrics, run, snapshot, train
from support.reference import Recipe

STEPS, SEQ_LEN = (2, 8) if host.REHEARSAL else (4, 512)
RECIPE = Recipe(STEPS, global_batch=2, seq_len=SEQ_LEN, lr=1e-4)
# Three divides the heads of SmolLM2-135M.
MESHES = [(3, "1x3"), (2, "2")]
LINE = "Day {}: the ferry leaves at {} o'clock, weather and walrus permitting.\n"


def model_and_data() -> tuple[Path, str]:
    if not os.environ.get("MODEL"):
        host.add_row("a published model", "skipped", "MODEL names none; random weights stand in")
        parity.write_tokens(seq_len=SEQ_LEN)
        return large_models.folder_of("llama-135m"), "tokens.bin"
    Path("text.txt").write_text("".join(LINE.format(day, day % 12) for day in range(300)))
    return Path(os.environ["MODEL"]), "text.txt"


def on_cpu(model: Path, data: str, precision: str) -> list[dict]:
    """Each precision has its own reference. An update that is small beside a weight moves its fp32
    master but not yet its bf16 copy, so the first steps in bf16 learn less, in any trainer."""
    out = f"model-on-cpu-{precision}"
    job = f"--data {data} --out {out} --device cpu --precision {precision} --no-save"
    train("--model", model, job, RECIPE.flags(), host.HOST_MEMORY)
    return metrics(out)


def main() -> None:
    model, data = model_and_data()
    expected = {precision: on_cpu(model, data, precision) for precision in ["fp32", "bf16"]}
    for ranks, mesh in MESHES:
        with host.check(f"{model.name} on {mesh}, with masters: the CPU's bytes"):
            line = ["distribute", model, f"--mesh {mesh} --master --overwrite"]
            run(*line, "-o model-cpu")
            host.on_ranks(ranks, "coloshard", *line, host.ON_GPUS, "-o model-gpu")
            assert snapshot("model-gpu") == snapshot("model-cpu"), "other bytes"
        for precision in expected:
            with host.attempt(f"training on {mesh} in {precision}"):
                out = f"model-{mesh}-{precision}"
                options = f"{host.ON_GPUS} --precision {precision} --no-save"
                job = parity.job("model-gpu", data, out)
                host.on_ranks(ranks, "colotrain", job, RECIPE.flags(), options)
                steps, tolerance = metrics(out), parity.TOLERANCES[precision]["loss"]
                print(steps, expected[precision])
                error = parity.deviation(steps, expected[precision], "loss")
                verdict = "passed" if error <= tolerance else "FAILED"
                detail = f"within {error:.1e} of {tolerance:.0e}"
                host.add_row(
                    f"training on {mesh} in {precision}: the CPU's losses", verdict, detail
                )
