#!/usr/bin/env python3
"""Measures colotrain beside TRL on short chats: SmolLM2-135M-Instruct, in fp32 on the CPU.

Each tries several ways to batch about 1,024 real tokens a step, and its fastest counts. Run it with
a Python that can import trl. Exits 1 if a target is missed.
"""

import argparse
import json
import os
import random
import sys
from pathlib import Path

import huggingface_hub

import frame
import measure
import training
from frame import judge, positive
from training import Record

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECORDS, WARM_UP_STEPS, LORA_RANK = 200, 1, 16
MIN_OVER_TRL = 1.3
SENTENCE = "the ferry leaves at dawn if weather and tide allow it to cross from island to town"
OURS = {
    "packed, 2 x 512 at once": "--seq-len 512 --global-batch 2 --micro-batch 2",
    "packed, 512 on each of 2 ranks": "--seq-len 512 --mesh 2 --zero 2",
}
BY_LENGTH = {"train_sampling_strategy": "group_by_length"}
THEIRS: dict[str, Record] = {
    "padded, 13 of like length": BY_LENGTH | {"per_device_train_batch_size": 13},
    "packed, 1,024 at once": {"packing": True, "max_length": 1024},
    "packed, 2 x 512 in turn": {
        "packing": True,
        "max_length": 512,
        "gradient_accumulation_steps": 2,
    },
}


def parse_options() -> argparse.Namespace:
    parser = frame.option_parser(__doc__)
    add = parser.add_argument
    add("--steps", type=positive, default=2, help="timed in each run (default: %(default)s)")
    add("--only", choices=["full", "lora"], help="leave out the other")
    return parser.parse_args()


def write_chats(path: Path) -> Path:
    """A question of 5 to 20 words and an answer of 10 to 40: some 70 tokens with the template's."""
    source = random.Random(0)

    def turn(role: str, least: int, most: int) -> list[Record]:
        words = source.choices(SENTENCE.split(), k=source.randint(least, most))
        return [{"role": role, "content": " ".join(words)}]

    with path.open("w") as file:
        for _ in range(RECORDS):
            record = {"prompt": turn("user", 5, 20), "completion": turn("assistant", 10, 40)}
            print(json.dumps(record), file=file)
    return path


def rate(steps: list[Record]) -> float:
    """The steps are of much the same size."""
    timed = steps[WARM_UP_STEPS:]
    return len(timed) / float(sum(1 / step["tokens_per_s"] for step in timed))


def race(options: argparse.Namespace, scratch: Path, model: str, data: Path, rank: int) -> bool:
    steps = options.steps + WARM_UP_STEPS
    common = f"--device cpu --precision fp32 --no-save --steps {steps}"
    common += f" --lora-rank {rank}" if rank else ""
    ours = {}
    for name, flags in OURS.items():
        command: measure.Command = ["--model", model, "--data", data, *f"{common} {flags}".split()]
        _, metrics = training.train(frame.program(options, "colotrain"), scratch / "run", command)
        ours[name] = rate(metrics)

    peer = Path(__file__).with_name("trl_peer.py")
    job = json.dumps({"steps": steps, "lora_rank": rank, "batchings": list(THEIRS.values())})
    output = measure.output_of([sys.executable, peer, model, data, scratch / "trl", job])
    theirs = dict(zip(THEIRS, map(rate, json.loads(output.splitlines()[-1])), strict=True))

    kind = f"LoRA of rank {rank}" if rank else "in full"
    print(f"\n{kind:<44}real tokens/s")
    for trainer, rates in ("colotrain", ours), ("TRL", theirs):
        for name, value in rates.items():
            print(f"{trainer:<11}{name:<33}{value:6.0f}", flush=True)
    ratio = max(ours.values()) / max(theirs.values())
    return judge(f"colotrain / TRL, {kind}", ratio, MIN_OVER_TRL, "x", at_least=True)


def benchmark(options: argparse.Namespace, scratch: Path) -> bool:
    print(f"hardware  {measure.describe_hardware(scratch)}", flush=True)
    for name in "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors":
        model = os.path.dirname(huggingface_hub.hf_hub_download(MODEL, name))
    package = Path(__file__).resolve().parents[2] / "tools" / "python"
    paths = filter(None, [str(package), os.environ.get("PYTHONPATH")])
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), COLOSHARD_PYTHON=sys.executable)
    os.environ.update(PYTHONWARNINGS="ignore", HF_HUB_OFFLINE="1")
    data = write_chats(scratch / "chats.jsonl")
    ranks = {"full": 0, "lora": LORA_RANK}
    kinds = [options.only] if options.only else list(ranks)
    return all([race(options, scratch, model, data, ranks[kind]) for kind in kinds])


if __name__ == "__main__":
    sys.exit(frame.run(benchmark, parse_options()))
