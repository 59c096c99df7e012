"""A LoRA run on the harness takes the steps that one CPU rank takes."""

from support import harness, parity
from support.reference import Recipe

RECIPE = Recipe(steps=3, global_batch=4, lr=1e-2, eps=1e-5)


def test_lora():
    parity.save_model("gpt2")
    parity.write_tokens()
    shared = "--lora-rank 5 --lora-alpha 12 --precision bf16"
    options = "--mesh 2 --zero 2 --offload cpu"
    expected = parity.colotrain(RECIPE, shared, out="cpu")
    gpus = harness.environment(memory=4 << 30, order=harness.ORDERS[1])
    steps = parity.colotrain(RECIPE, shared, "--device cuda --timeout 60", options, env=gpus)
    parity.assert_steps_match(steps, expected, "bf16")
