"""Offload changes where the state lives, and neither the losses nor what the plan promised."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from support.command import (
    COLOTRAIN,
    COULD_NOT,
    MEASURED,
    SANITIZED,
    assert_mentions,
    command_line,
    metrics,
    mpirun,
    report,
    run,
    train,
)
from support.parity import on_ranks

SIZES = {"vocab_size": 301, "hidden_size": 96, "num_hidden_layers": 12, "num_attention_heads": 4}
CONFIGS = {
    "tied": {"model_type": "opt", "ffn_dim": 384, "max_position_embeddings": 16},
    "untied": {"model_type": "llama", "intermediate_size": 250, "num_key_value_heads": 2},
}
JOB = "--data tokens.bin --out run --device cpu --seq-len 8 --threads 1 --lr 1e-3 --steps 4"
BUSY = "--eval-data held-out.bin --eval-every 2 --save-every 2"
OVERFLOWING = "--precision fp16 --loss-scale 5e5 --steps 8"
STATE = ("working", "master", "moments", "gradients")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("offload")
    for name, config in CONFIGS.items():
        (root / "config.json").write_text(json.dumps(SIZES | config))
        run("distribute", root / "config.json", "--init --mesh 1 -o", root / name)
    return root


@pytest.fixture(autouse=True)
def _inputs(models, scratch):
    tokens = np.random.default_rng(0).integers(0, 301, 1001, dtype="<u2")
    tokens.tofile("tokens.bin")
    tokens[:17].tofile("held-out.bin")
    for name in CONFIGS:
        Path(name).symlink_to(models / name)


def plan(*flags):
    return report("plan", JOB, *flags)


def ranks_of(planned):
    return planned["mesh"]["dp"] * planned["mesh"]["tp"]


def measured(*flags):
    """Trains, holds the run to its plan by the system's count, and returns each rank's usage."""
    planned = plan(*flags)
    ranks, peaks = ranks_of(planned), planned["peak_bytes"]
    launcher = [*mpirun(ranks), "--mca", "pml", "ob1"] if ranks > 1 else []
    result = train(JOB, *flags, "--quiet", under=[*launcher, *MEASURED])
    usages = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(usages) == ranks
    for tier, budget in planned["budget_bytes"].items():
        assert budget is None or peaks[tier] <= budget
    device = metrics("run")[-1]["peak_bytes"]["device"]
    assert device <= peaks["device"]
    apart = ranks * peaks["device"] if planned["budget_bytes"]["device"] else 0
    assert SANITIZED or sum(usage["peak"] for usage in usages) <= peaks["host"] + apart
    return usages


def flags_for(regime, setup):
    """Budgets that bring a regime about, worked out from what `--offload cpu` holds."""
    if regime in ("cpu", "disk"):
        return f"--offload {regime}"
    least = plan(setup, "--offload cpu --device-memory 1GB --host-memory 1GB")
    ranks, host = ranks_of(least), least["memory"]["step"]["host"]
    hot, optimizer = host["working"] + host["gradients"], host["master"] + host["moments"]
    state, besides = hot + optimizer, sum(host.values()) - hot - optimizer + 2_000_000 * ranks
    on_device, on_host = {
        "resident": (2 * state, 2 * state),
        "optimizer pinned": (hot + optimizer // 4, 2 * state),
        "cache": (hot // 2, 2 * state),
        "host short": (hot * 2 // 3, state - hot // 8 - 1_000_000 * ranks),
        "spilled": (hot // 2, optimizer // 4),
        "pinned and spilled": (hot + optimizer // 4, optimizer // 8),
    }[regime]
    device = least["peak_bytes"]["device"] + on_device // ranks
    budgets = f"--device-memory {device} --host-memory {besides + on_host}"
    return f"--offload auto --offload-dir swap {budgets}"


# The offload in effect, and whether the device is home to any weights and any moments.
REGIMES = {
    "cpu": ("cpu", False, False),
    "disk": ("disk", False, False),
    "resident": ("none", True, True),
    "optimizer pinned": ("cpu", True, True),
    "cache": ("cpu", False, False),
    "host short": ("cpu", True, False),
    "spilled": ("disk", False, False),
    "pinned and spilled": ("disk", True, True),
}
ALWAYS = ["cpu", "disk", "cache", "spilled"]


def assert_regime(regime, planned):
    offload, has_weights, has_moments = REGIMES[regime]
    device = planned["memory"]["step"]["device"]
    assert (planned["offload"], device["moments"] > 0) == (offload, has_moments)
    assert planned["zero"] < 3 or (device["working"] > 0) == has_weights


def assert_same_losses(steps, expected, tolerance):
    assert [step["skipped"] for step in steps] == [step["skipped"] for step in expected]
    assert [s["loss"] for s in steps] == pytest.approx([s["loss"] for s in expected], rel=tolerance)


def assert_prefetched_after_the_warm_up(steps):
    updates = [step["prefetched"] for step in steps if not step["skipped"]]
    assert updates[1:]
    assert updates == [False] + [True] * len(updates[1:])


@pytest.mark.parametrize(
    ("setup", "regimes", "tolerance"),
    [
        ("--model tied --precision fp32 --global-batch 2", REGIMES, 1e-6),
        # Only with offload does one rank keep its gradients in 16 bits.
        ("--model untied --precision bf16 --recompute", REGIMES, 2e-3),
        (f"--model tied {OVERFLOWING}", ["disk", "optimizer pinned", "host short"], 2e-3),
        (f"--model untied {OVERFLOWING} --zero 2 --global-batch 2", ["cache", "disk"], 1e-6),
        ("--model tied --precision bf16 --zero 1", ALWAYS, 1e-6),
        on_ranks("--model untied --precision fp32 --zero 1 --mesh 2", ["cpu", "spilled"], 1e-6),
        on_ranks(
            "--model tied --precision bf16 --zero 2 --mesh 3 --global-batch 6", ["disk"], 1e-6
        ),
        on_ranks(f"--model tied {OVERFLOWING} --mesh 2x2", ["pinned and spilled"], 1e-6),
    ],
)
def test_every_placement_gives_the_same_losses_within_its_budgets(setup, regimes, tolerance):
    setup = f"{setup} {BUSY}"
    measured(setup)
    shutil.move("run", "resident")
    expected = metrics("resident")
    assert any(step["skipped"] for step in expected) == ("fp16" in setup)
    for regime in regimes:
        flags = flags_for(regime, setup)
        assert_regime(regime, plan(setup, flags))
        measured(setup, flags)
        assert_same_losses(metrics("run"), expected, tolerance)
        held_out = [[e["loss"] for e in metrics(r, "eval.jsonl")] for r in ("run", "resident")]
        assert held_out[0] == pytest.approx(held_out[1], rel=tolerance)
        if regime != "resident":
            assert_prefetched_after_the_warm_up(metrics("run"))
        shutil.rmtree("run")
    assert not list(Path().glob("swap/*"))


@pytest.mark.parametrize("regime", ["disk", "host short", "pinned and spilled"])
def test_a_resumed_run_ends_as_an_unbroken_one(regime):
    setup = "--model tied --precision bf16 --global-batch 2 --save-every 2 --clip 0"
    train(JOB, setup, "--out unbroken")
    measured(setup, flags_for(regime, setup), "--resume unbroken/step-2")
    run("diff run unbroken")
    assert_prefetched_after_the_warm_up(metrics("run"))


@pytest.mark.parametrize("mesh", ["1", on_ranks("2")])
def test_loading_saving_and_steps_move_little_more_than_they_must(mesh):
    setup = f"--model tied --precision bf16 --mesh {mesh} --offload disk"
    weights = 2 * report("inspect tied")["parameters"]
    state = 7 * weights

    def moved(*flags):
        shutil.rmtree("run", ignore_errors=True)
        usages = measured(setup, *flags)
        return np.array([sum(u[key] for u in usages) for key in ("bytes_read", "bytes_written")])

    train(JOB, setup, "--mesh 1 --steps 1 --out saved")
    resident = moved("--resume saved --no-save --steps 2 --offload none")
    one, two = (moved(f"--resume saved --no-save --steps {n}") - resident for n in (2, 3))
    step = two - one
    # The weights are read twice, and come and go once more as gradients.
    assert (step < 1.15 * np.array([state + 2 * weights, state + weights])).all()
    assert (one - step < np.array([0.2 * state, 1.2 * state])).all()
    saving = moved("--resume saved --steps 2") - resident - one
    assert (saving < 1.2 * state).all()


def test_the_report_shows_each_tier_and_the_wait():
    flags = "--model tied --precision fp32 --offload disk --no-save"
    result = train(JOB, flags, "--json")
    outcome, planned = json.loads(result.stdout), plan(flags)
    assert (outcome["offload"], outcome["chunk_bytes"]) == ("disk", planned["chunk_bytes"])
    assert outcome["memory"] == planned["memory"]["step"]
    assert outcome["planned_bytes"] == planned["peak_bytes"]
    assert sum(outcome["memory"]["disk"][item] for item in STATE) >= 16 * outcome["parameters"]
    steps = metrics("run")
    waited, seconds = (
        sum(s["disk_wait_s"] for s in steps),
        sum(8 / s["tokens_per_s"] for s in steps),
    )
    assert outcome["disk_wait_share"] == pytest.approx(waited / seconds)
    text = train(JOB, flags, "--overwrite").stdout
    assert_mentions(text, "to disk, in chunks of", "\ndevice ", "\nhost ", "\ndisk ", "\nwaited ")


def test_a_disk_that_fails_in_a_step_is_named(faulty_storage):
    flags = "--model tied --precision fp32 --offload disk --offload-dir swap"
    environment = faulty_storage("write", "fail", at=300)
    result = run(JOB, flags, program=COLOTRAIN, env=environment, code=COULD_NOT)
    assert_mentions(result.stderr, "step 1/4", "cannot write", "in swap", "no space")


def test_a_suspension_while_waiting_for_the_disk_is_not_a_stall(faulty_storage):
    flags = "--model tied --precision fp32 --offload disk --offload-dir swap --timeout 1"
    line = command_line(JOB, flags, "--steps 1 --no-save", program=COLOTRAIN)
    stop = faulty_storage("read", "stop", at=20, root=Path("swap").resolve())
    with subprocess.Popen(line, env={**os.environ, **stop}) as process:
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        time.sleep(1.5)
        process.send_signal(signal.SIGCONT)
    assert process.returncode == 0
