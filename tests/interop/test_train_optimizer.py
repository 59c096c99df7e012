"""Schedules, AdamW's settings, and which tokens count in the loss."""

import json
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from support import parity, reference
from support.command import metrics, train
from support.data import NO_TARGET
from support.parity import assert_steps_match, assert_weights_match, colotrain, on_ranks
from support.reference import Recipe
from support.vocabulary import prose, save_tokenizer

BASE = Recipe(steps=8, global_batch=2, lr=3e-3)


@pytest.mark.parametrize(
    "change",
    [
        {"schedule": "linear"},
        {"schedule": "cosine"},
        *({"schedule": name, "warmup": 3} for name in ["constant", "linear", "cosine"]),
        {"schedule": "cosine", "warmup": 8},
        {"schedule": "linear", "warmup": 20},
        {"weight_decay": 0},
        {"weight_decay": 5},
        {"betas": (0.5, 0.999)},
        {"betas": (0.9, 0.5)},
        {"betas": (0.0, 0.0), "eps": 1e-4},  # With a tiny eps, rounding would decide signs.
        {"eps": 1e-3},
        {"clip": 0},
        {"clip": 1e-6},
    ],
    ids=str,
)
def test_a_setting(change):
    model, samples = parity.save_model("llama-biases"), parity.write_tokens()
    recipe = replace(BASE, **change)
    expected = reference.train(model, samples, recipe)
    steps = colotrain(recipe)
    assert_steps_match(steps, expected.steps)
    assert_weights_match("run", expected)
    parity.assert_tells_apart(steps, reference.train(model, samples, BASE).steps)


@pytest.mark.parametrize(("schedule", "warmup"), [("cosine", 0.21), ("linear", 0.5), ("cosine", 1)])
def test_a_warm_up_share_and_a_least_rate_through_a_resume(schedule, warmup):
    parity.save_model("llama")
    parity.write_tokens()
    options = f"--lr 1e-3 --min-lr 2e-4 --schedule {schedule} --warmup {warmup} --seq-len 16"
    train(parity.job(), options, "--steps 10 --save-every 2")
    train("--resume run/step-2 --out run --overwrite --device cpu")

    arguments = SimpleNamespace(warmup_steps=warmup)
    warmup_steps = transformers.TrainingArguments.get_warmup_steps(arguments, 10)
    name, least = {
        "cosine": ("cosine_with_min_lr", {"min_lr": 2e-4}),
        "linear": ("polynomial", {"lr_end": 2e-4}),
    }[schedule]
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    factor = transformers.get_scheduler(name, optimizer, warmup_steps, 10, least).lr_lambdas[0]
    expected = [1e-3 * factor(step) for step in range(10)]
    assert [line["lr"] for line in metrics("run")] == pytest.approx(expected, rel=1e-12)


def test_the_defaults_and_the_wrap_into_new_epochs():
    model, samples = parity.save_model("llama"), parity.write_tokens(count=7)
    defaults = Recipe(global_batch=3, lr=2e-5, schedule="cosine", weight_decay=0)
    expected = reference.train(model, samples, defaults)
    train(parity.job(), "--steps 20 --global-batch 3 --seq-len 16 --no-shuffle")
    assert_steps_match(metrics("run"), expected.steps)
    assert_weights_match("run", expected)


def write_pairs(path, count, tokenizer, seq_len=Recipe.seq_len):
    """Writes prompts with from one to a dozen counted tokens, and returns the samples."""
    rng, records, samples = random.Random(count), [], []
    while len(samples) < count:
        prompt = prose(rng.randint(1, 3), rng.random())
        completion = prose(rng.choice([0, 0, 1, 4]), rng.random())
        given, answer = tokenizer.encode(prompt).ids, [*tokenizer.encode(completion).ids, 0]
        if len(given) <= seq_len:
            labels = [NO_TARGET] * len(given) + answer + [NO_TARGET] * seq_len
            samples.append(((given + answer + [0] * seq_len)[:seq_len], labels[1 : seq_len + 1]))
            records.append(json.dumps({"prompt": prompt, "completion": completion}) + "\n")
    Path(path).write_text("".join(records))
    return samples


def counted(samples):
    return [sum(target != NO_TARGET for target in targets) for _, targets in samples]


@pytest.mark.parametrize(
    "options",
    ["--micro-batch 1", on_ranks("--mesh 3 --micro-batch 2"), on_ranks("--mesh 2x2 --zero 2")],
)
def test_the_loss_is_the_mean_over_the_completions_of_the_whole_batch(options):
    """Held-out samples do not fill their last batch, so some ranks have no counted token in it."""
    model = parity.save_model("qwen2")
    tokenizer = save_tokenizer(model, 101)
    samples, held_out = write_pairs("a.jsonl", 30, tokenizer), write_pairs("b.jsonl", 7, tokenizer)
    assert min(counted(samples)) == 1 and max(counted(samples)) > 8
    recipe = Recipe(steps=8)
    expected = reference.train(model, samples, recipe)
    steps = colotrain(recipe, "--data a.jsonl --eval-data b.jsonl --no-pack", options)
    assert_steps_match(steps, expected.steps)
    assert_weights_match("run", expected)
    first = metrics("run", "eval.jsonl")[0]
    assert first["tokens"] == sum(counted(held_out))
    assert first["loss"] == pytest.approx(reference.evaluate(model, held_out), rel=1e-5)
