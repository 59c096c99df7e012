"""bf16 and fp16 against the fp32 reference, their masters, and fp16's loss scale."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import coloshard
from support import parity, reference
from support.command import COULD_NOT, assert_mentions, metrics, snapshot, train
from support.parity import assert_steps_match, assert_weights_match, colotrain, on_ranks
from support.reference import Recipe

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# With one micro-batch under stage 3, gradients take the place of the working weights.
IN_PLACE = "--mesh 2 --zero 3 --micro-batch 3"


def working_weight(name):
    """As the run's last step stores it. An export would start from the masters."""
    with coloshard.open("run", framework="torch") as step:
        return step[name][...]


def skipped(steps):
    return [step["step"] for step in steps if step["skipped"]]


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("opt", "--micro-batch 6"),
        ("llama-biases", "--micro-batch 2 --recompute"),
        on_ranks("gpt2", IN_PLACE),
        on_ranks("opt-350m", "--mesh 3 --zero 1 --micro-batch 1"),
        on_ranks("qwen2", "--mesh 2x2 --zero 2 --micro-batch 3"),
        on_ranks("qwen3-biases", "--mesh 1x4 --micro-batch 3"),
    ],
)
def test_twenty_steps(variant, options, precision):
    model, samples = parity.save_model(variant), parity.write_tokens()
    steps = colotrain(Recipe(), f"--precision {precision} --loss-scale 1024", options)
    assert not skipped(steps)
    expected = reference.train(model, samples, Recipe())
    tolerance = f"{precision} with ReLU" if variant.startswith("opt") else precision
    assert_steps_match(steps, expected.steps, tolerance)
    assert_weights_match("run", expected, tolerance)
    for name, master in parity.merged_weights("run").items():
        assert torch.equal(working_weight(name), master.to(DTYPES[precision])), name


@pytest.mark.parametrize("scale", [1, 64, 8192])
def test_the_norm_and_the_update_do_not_depend_on_the_loss_scale(scale):
    """Without clipping and with this eps, the update is proportional to the gradient."""
    recipe = Recipe(steps=4, lr=0.1, eps=10, clip=0, weight_decay=0)
    expected = reference.train(parity.save_model("llama"), parity.write_tokens(), recipe)
    steps = colotrain(recipe, f"--precision fp16 --loss-scale {scale}")
    assert [step["loss_scale"] for step in steps] == [scale] * 4
    assert_steps_match(steps, expected.steps, "fp16")
    assert_weights_match("run", expected, "fp16")


@pytest.mark.parametrize("options", ["", on_ranks(IN_PLACE), on_ranks("--mesh 2x2 --zero 1")])
def test_overflow_halves_the_scale_and_holds_adam_and_the_schedule(options):
    recipe = Recipe(steps=16, schedule="linear", warmup=2)
    model, samples = parity.save_model("gpt2"), parity.write_tokens()
    steps = colotrain(recipe, f"--precision fp16 --loss-scale {2**24}", options)
    assert steps[0]["skipped"] and len(skipped(steps)) < 10
    for step, following in zip(steps, steps[1:], strict=False):
        assert following["loss_scale"] == step["loss_scale"] / (2 if step["skipped"] else 1)
    expected = reference.train(model, samples, recipe, skipped=skipped(steps))
    assert_steps_match(steps, expected.steps, "fp16")
    assert_weights_match("run", expected, "fp16")


def edit_weight(name, index, value):
    weights = load_file("model/model.safetensors")
    weights[name][index] = value
    save_file(weights, "model/model.safetensors", {"format": "pt"})


def state(step):
    return {name: digest for name, digest in snapshot(step).items() if "safetensors" in name}


@pytest.mark.parametrize(
    "options",
    [
        "--micro-batch 1",
        on_ranks(IN_PLACE),
        on_ranks("--mesh 3 --zero 0"),
        on_ranks("--mesh 2x2 --zero 3 --micro-batch 1"),
    ],
)
def test_infinity_in_one_sample_skips_the_step_on_every_rank(options):
    """Id 100 occurs only in the last sample of step 3. Its embedding and its position's add up to
    more than fp16 holds."""
    parity.save_model("gpt2-untied")
    edit_weight("transformer.wte.weight", (100, 0), 65_504)
    edit_weight("transformer.wpe.weight", (15, 0), 20)
    samples = parity.write_tokens(vocab=100)
    samples[17][0][15] = samples[17][1][14] = 100
    with open("tokens.bin", "r+b") as tokens:
        tokens.seek(2 * (17 * 16 + 15))
        tokens.write(bytes([100, 0]))
    recipe = Recipe(steps=5, schedule="cosine", weight_decay=0)
    steps = colotrain(recipe, "--precision fp16 --loss-scale 512 --save-every 1", options)
    assert skipped(steps) == [3]
    assert [step["loss_scale"] for step in steps] == [512, 512, 512, 256, 256]
    assert state("run/step-1") != state("run/step-2") == state("run/step-3")
    expected = reference.train("model", samples, recipe, skipped=[3])
    assert_steps_match(steps[3:], expected.steps[3:], "fp16")


@pytest.mark.parametrize("options", ["", on_ranks("--mesh 2x2")])
def test_endless_overflow_stops_and_names_the_tensor(options):
    """The last layer's attention gives infinity, so the head's is the first gradient to go bad."""
    parity.save_model("llama")
    parity.write_tokens()
    edit_weight("model.layers.1.self_attn.o_proj.weight", ..., 60_000)
    args = [parity.job(), Recipe().flags(), "--precision fp16 --loss-scale 8", options]
    assert_mentions(train(*args, code=COULD_NOT).stderr, "step 4", "lm_head.weight", "bf16")
    assert skipped(metrics("run")) == [1, 2, 3]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_without_a_loss_scale_a_bad_gradient_stops_at_once(precision):
    parity.save_model("llama")
    parity.write_tokens()
    edit_weight("model.norm.weight", 3, float("nan"))
    result = train(parity.job(), Recipe().flags(), "--precision", precision, code=COULD_NOT)
    assert_mentions(result.stderr, "step 1", "lm_head.weight", "not finite")
    assert not list(Path("run").glob("step-*"))


def test_the_scale_doubles_after_2000_clean_steps_across_a_resume():
    parity.save_model("llama", num_hidden_layers=1, hidden_size=24)
    parity.write_tokens()
    recipe = Recipe(steps=1990, global_batch=1, seq_len=2, lr=0)
    colotrain(recipe, "--precision fp16 --loss-scale 4")
    train(parity.job(), replace(recipe, steps=2002).flags(), "--precision fp16 --resume auto")
    assert [step["loss_scale"] for step in metrics("run")] == [4] * 2000 + [8] * 2


@pytest.mark.parametrize("precision", DTYPES)
def test_masters_keep_what_the_working_weights_round_away(precision):
    """A step of Adam moves a weight by about the rate, which 16 bits cannot tell from nothing."""
    name, start = "model.norm.weight", 1 + 2**-12
    parity.save_model("llama")
    edit_weight(name, ..., start)
    recipe = Recipe(steps=4, lr=2**-16, global_batch=6)
    expected = reference.train("model", parity.write_tokens(count=6), recipe)
    colotrain(replace(recipe, steps=2), f"--precision {precision} --loss-scale 64")
    train(parity.job(), recipe.flags(), f"--precision {precision} --resume auto")
    assert working_weight(name).tolist() == [1] * 48
    moved, wanted = parity.merged_weights("run")[name] - start, expected.weights[name] - start
    assert moved.abs().tolist() == pytest.approx(wanted.abs().tolist(), rel=0.1)
