"""Fine-tuning on chats against transformers, which takes each conversation by itself."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

from support import data, reference, stored
from support.chat import WITH_PYTHON, conversation, marked, save_chat_tokenizer, turns, write_lines
from support.command import (
    CHECK_FAILED,
    WRONG_USAGE,
    assert_mentions,
    metrics,
    train,
)
from support.vocabulary import prose

NO_PYTHON = {"COLOSHARD_PYTHON": "absent"}
CPU = "--device cpu --precision fp32"


def reference_losses(folder, records, steps, lr):
    """Each step takes all the records, so that it does not matter how they are packed."""
    model = reference.load(folder, dropout=0).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0, fused=True)
    pad = torch.nn.utils.rnn.pad_sequence
    ids, labels = ([torch.tensor(record[part]) for record in records] for part in range(2))
    losses = []
    for step in range(steps):
        loss = model(pad(ids, True), labels=pad(labels, True, data.IGNORED), use_cache=False).loss
        losses.append(loss.item())
        if step + 1 < steps:
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
    return losses


def losses(run):
    return [step["loss"] for step in metrics(run)]


@pytest.mark.real_models
@pytest.mark.mpi
def test_smollm2_on_two_ranks_packed_and_not():
    for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]:
        hub_name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        cached = huggingface_hub.try_to_load_from_cache(hub_name, name)
        source = Path(cached or huggingface_hub.hf_hub_download(hub_name, name)).parent
    system = [{"role": "system", "content": "Arr."}]
    chats = [
        turns("Hi", "Ahoy, matey!", "Bye", "Fair winds ⛵"),
        system + turns("2+2?", "4"),
        system + turns("Go", "Aye"),
        system + turns("Où?", "Là", "Ok", "Yo"),
    ]
    write_lines("chat.jsonl", [{"messages": chat} for chat in chats])
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    records = [marked(tokenizer, chat) for chat in chats]
    wanted = reference_losses(source, records, steps=2, lr=1e-5)

    job = f"--data chat.jsonl {CPU} --mesh 2 --steps 2 --lr 1e-5 --schedule constant --no-save"
    lengths = [len(ids) for ids, _ in records]
    seq_len = max(lengths[0], sum(lengths[1:]))
    packed = f"--out packed --seq-len {seq_len} --show-samples 2"
    shown = train("--model", source, job, packed, env=WITH_PYTHON).stdout
    apart = f"--out apart --seq-len {max(lengths)} --no-pack --global-batch 4 --micro-batch 2"
    train("--model", source, job, apart, env=WITH_PYTHON)
    assert losses("packed") == pytest.approx(wanted, rel=1e-4)
    assert losses("apart") == pytest.approx(wanted, rel=1e-4)

    for chat in chats:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
        for answer in (turn["content"] for turn in chat if turn["role"] == "assistant"):
            text = text.replace(f"\n{answer}<|im_end|>\n", f"\n[[{answer}<|im_end|>\n]]")
        assert "  " + text.replace("\n", "\\n") in shown.splitlines()


@pytest.mark.mpi
def test_a_resume_on_another_mesh_needs_no_python_until_the_data_changes(llama):
    save_chat_tokenizer(llama, 101)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(llama)
    chats = [turns(prose(1, seed), prose(2, seed + 9), "ba", "de") for seed in range(6)]
    write_lines("a.jsonl", [{"messages": chat} for chat in chats[:4]])
    write_lines("more/b.jsonl", [{"messages": chat} for chat in chats[4:]])
    records = [marked(tokenizer, chat) for chat in chats]
    seq_len = 2 * max(len(ids) for ids, _ in records)
    job = f"--model llama --data a.jsonl --data=more --out run {CPU} --seq-len {seq_len}"
    job += " --global-batch 3 --lr 1e-3 --schedule constant --steps 2 --mesh 1x2 --json"
    assert json.loads(train(job, env=WITH_PYTHON).stdout)["samples"] == 3
    train("--resume auto --out run --steps 4 --mesh 3 --device cpu", env=NO_PYTHON)
    assert losses("run") == pytest.approx(reference_losses(llama, records, 4, 1e-3), rel=1e-4)

    write_lines("more/b.jsonl", [{"messages": conversation(0)}, {"messages": turns("ba")}])
    resume = "--resume auto --out run --steps 5 --mesh 1 --device cpu"
    failure = train(resume, env=WITH_PYTHON, code=CHECK_FAILED)
    assert_mentions(failure.stderr, "more/b.jsonl: line 2: ", "no turn of the assistant")
    assert len(losses("run")) == 4


def test_padding_is_not_counted_as_tokens(llama):
    write_lines("a.jsonl", [{"input_ids": [1, 2, 3]}])
    job = f"--model llama --data a.jsonl --out run {CPU} --seq-len 64 --steps 2 --no-save"
    result = train(job, "--json --show-samples 5")
    assert json.loads(result.stdout)["tokens"] == 2 * 3
    assert result.stderr.splitlines().count("  <1>[[<2><3>]]") == 1


def test_the_default_length_may_not_cut_most_answers(llama):
    config = json.loads(Path("llama/config.json").read_text())
    Path("llama/config.json").write_text(json.dumps(config | {"max_position_embeddings": 1024}))
    write_lines("a.jsonl", [{"input_ids": [1] * 700, "labels": [-100] * 500 + [1] * 200}])
    job = f"--model llama --data a.jsonl --out run {CPU} --no-save"
    assert_mentions(train(job, code=WRONG_USAGE).stderr, "a.jsonl", "94%", "--seq-len 699")
    assert_mentions(train(job, "--seq-len 512").stderr, "1 record truncated", "94%")


def test_a_run_of_the_release_keeps_its_samples():
    """It joined documents into one stream, so to it they were the same as a file of their ids."""
    kept = stored.ROOT / "manifest-1-csz-1"
    ids = np.fromfile(kept / "tokens.bin", "<u2").tolist()
    write_lines("a.jsonl", [{"input_ids": ids[at : at + 5]} for at in range(0, len(ids), 5)])
    job = "--resume auto --mesh 1 --device cpu --seq-len 8 --schedule constant"
    for run in "ids", "documents":
        shutil.copytree(kept / "sharded", f"{run}/step-3")
    train(job, "--out ids --steps 7 --data", kept / "tokens.bin")
    for steps in 5, 7:
        result = train(job, f"--out documents --steps {steps} --data a.jsonl")
        assert "from its beginning" not in result.stderr
    assert losses("documents") == losses("ids")
