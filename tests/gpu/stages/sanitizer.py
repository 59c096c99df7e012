"""Short training runs, and the norms' cases, under compute-sanitizer."""

from stages import host
from support import parity
from support.reference import Recipe

# Our kernels are in unnamed namespaces. NCCL tries calls that may fail.
OPTIONS = "--error-exitcode 99 --report-api-errors no --kernel-name kns=_GLOBAL__N_"
RUNS = [("memcheck", "gpt2"), ("memcheck", "qwen3"), ("racecheck", "qwen3"), ("synccheck", "qwen3")]


def main() -> None:
    sanitizer = host.find_tool("compute-sanitizer")
    if not sanitizer:
        return
    under = [sanitizer, *OPTIONS.split(), "--require-cuda-init", "no" if host.REHEARSAL else "yes"]
    parity.write_tokens()
    for tool, variant in RUNS:
        with host.check(f"{tool}, training {variant}"):
            job = parity.job(parity.save_model(variant, variant), out=f"{tool}-{variant}")
            recipe = Recipe(steps=1, global_batch=2, dropout=0.1).flags()
            options = f"{host.ON_GPUS} --precision bf16 --offload cpu"
            host.on_ranks(1, "colotrain", job, recipe, options, under=(*under, "--tool", tool))
    for tool in ["memcheck", "racecheck"]:  # rows of several warps, which use shared memory
        with host.check(f"{tool}, the norms' cases"):
            host.on_ranks(1, "kernel_conformance", "cuda norm", under=(*under, "--tool", tool))
