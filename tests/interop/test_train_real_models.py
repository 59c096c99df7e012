"""Published models, fine-tuned on two ranks from a text file."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest
import transformers

from support import data, reference
from support.command import metrics, run, train
from support.tokenizing import ORDINARY

pytestmark = [pytest.mark.real_models, pytest.mark.mpi]

SEQ_LEN, BATCH = 32, 2
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
PLACES = ["Brindle Quay", "Harrow Sound", "Osk", "Little Tarn", "Cape Wether"]
# The first batch has several scripts, so a wrong token id there would change the first loss.
OPENING = "Café 9:45, 今天天气很好, Съешь же, مرحبا 👩‍👧\n" + ORDINARY["code"]


def timetable(days):
    line = "Day {}: the ferry leaves {} at dawn, weather and walrus permitting.\n"
    return "".join(line.format(day, PLACES[day % len(PLACES)]) for day in days)


def fetch(model):
    for name in FILES:
        cached = huggingface_hub.try_to_load_from_cache(model, name)
        path = cached or huggingface_hub.hf_hub_download(model, name)
    return Path(path).parent


def samples_of(path, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(Path(path).read_text())["input_ids"]
    return data.windows([*ids, tokenizer.eos_token_id], SEQ_LEN)


@pytest.mark.parametrize(
    ("model", "mesh"),
    [("openai-community/gpt2", "1x2"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "2")],
)
def test_fine_tuning_from_text(model, mesh):
    source = fetch(model)
    Path("train.txt").write_text(OPENING + timetable(range(1, 20)))
    Path("held-out.txt").write_text(timetable(range(50, 54)))
    recipe = reference.Recipe(steps=4, global_batch=BATCH, seq_len=SEQ_LEN, lr=1e-4)
    files = "--data train.txt --eval-data held-out.txt --out run"
    train("--model", source, files, recipe.flags(), "--device cpu --precision fp32 --mesh", mesh)

    first_batch = samples_of("train.txt", source)[:BATCH]
    first_loss = metrics("run")[0]["loss"]
    assert first_loss == pytest.approx(reference.evaluate(source, first_batch), rel=1e-5)
    before, after = (line["loss"] for line in metrics("run", "eval.jsonl"))
    assert after < 0.8 * before

    run("merge run --dtype fp32 -o merged")
    shutil.rmtree("run")
    held_out = samples_of("held-out.txt", "merged")
    assert after == pytest.approx(reference.evaluate("merged", held_out), rel=1e-5)
