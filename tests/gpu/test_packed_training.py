"""Packed records on the harness, where some passes have no token that counts."""

import json
from pathlib import Path

import pytest

from support import harness, parity
from support.chat import write_lines
from support.reference import Recipe

RECIPE = Recipe(steps=2, global_batch=2, seq_len=20, lr=1e-2, eps=1e-5)


def held_out_losses(run):
    return [json.loads(line)["loss"] for line in Path(run, "eval.jsonl").read_text().splitlines()]


def test_lora_on_records_either_side_of_longropes_length():
    """The one held-out sample leaves the second dp rank only padding."""
    parity.save_model("phi3-longrope", original_max_position_embeddings=8)
    records = [
        {"input_ids": list(range(1, length + 1)), "labels": [-100] * 3 + list(range(4, length + 1))}
        for length in (5, 14, 6, 12, 7, 9)
    ]
    write_lines("a.jsonl", records)
    write_lines("b.jsonl", records[:2])
    shared = "--data a.jsonl --eval-data b.jsonl --lora-rank 4 --no-save"
    expected = parity.colotrain(RECIPE, shared, out="cpu")
    gpus = harness.environment(memory=4 << 30, order=harness.ORDERS[1])
    steps = parity.colotrain(RECIPE, shared, "--device cuda --timeout 60 --mesh 2", env=gpus)
    parity.assert_steps_match(steps, expected)
    assert held_out_losses("run") == pytest.approx(held_out_losses("cpu"), rel=1e-5)
