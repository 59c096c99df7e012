"""Chats, and the forms of file that the Python package prepares."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import os
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow.parquet
import pytest
import transformers

from coloshard import DamagedError, InvalidError, prepare
from coloshard._preparing._records import Converter
from support.chat import (
    CHATML,
    STOP,
    WITH_PYTHON,
    conversation,
    marked,
    save_chat_tokenizer,
    turns,
    write_lines,
)
from support.data import DAMAGED, IGNORED, UNSUPPORTED, VOCAB, load, refused
from support.vocabulary import END

CHAT = turns("ba de", "<think>hm</think>fi go", "ha 世界", "<think>so</think>ki 😀")
FIRST, SECOND = CHAT[1]["content"], CHAT[3]["content"]
# Each has one of the habits of published templates, and what then counts of CHAT.
TEMPLATES = {
    "plain": (CHATML, [f"{FIRST}{STOP}\n", f"{SECOND}{STOP}\n"]),
    "drops earlier thinking, as Qwen3's": (
        CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]"),
        [f"fi go{STOP}\n", f"{SECOND}{STOP}\n"],
    ),
    "prompts with more than a turn has, as R1's": (
        CHATML.replace("assistant\n", "assistant\n<think>\n"),
        [f"{FIRST}{STOP}\n", f"{SECOND}{STOP}\n"],
    ),
    "ends the whole, as Phi-3's": (
        CHATML.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"),
        [f"{FIRST}{STOP}\n", f"{SECOND}{STOP}\n{END}"],
    ),
    "ends the last turn otherwise, as gpt-oss's": (
        CHATML.replace(
            f"{STOP}\n", "{{ eos_token if loop.last and m.role != 'user' else '<|im_end|>' }}"
        ),
        [FIRST + STOP, SECOND + END],
    ),
    "moves the system's text to the last question, as Mistral's": (
        "{% for m in messages %}{% if m.role == 'user' %}[INST]"
        "{{ 'Be brief.' if loop.revindex <= 2 }}"
        "{{ m.content }}[/INST]{% else %} {{ m.content + eos_token }}{% endif %}{% endfor %}",
        [f"{FIRST}{END}", f" {SECOND}{END}"],
    ),
    "has marks that leave out the end of a turn": (
        CHATML.replace(
            "{{ m.content }}",
            "{% if m.role == 'user' %}{{ m.content }}{% else %}"
            "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}",
        ),
        [FIRST + STOP, SECOND + STOP],
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat-model")
    save_chat_tokenizer(folder, VOCAB)
    return folder


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture
def with_python(monkeypatch):
    for name, value in WITH_PYTHON.items():
        monkeypatch.setenv(name, value)


def convert(model, record, template=CHATML):
    converter = Converter(str(model), "the-model")
    converter._tokenizer.chat_template = template
    return converter.convert(record)


def counted_texts(tokenizer, record):
    pairs = zip(record["input_ids"], record["labels"], strict=True)
    runs = itertools.groupby(pairs, lambda pair: pair[1] != IGNORED)
    return [tokenizer.decode([label for _, label in run]) for counts, run in runs if counts]


@pytest.mark.parametrize("habit", TEMPLATES)
def test_the_answers_count_with_their_ends(model, tokenizer, habit):
    template, answers = TEMPLATES[habit]
    record = convert(model, {"messages": CHAT}, template)
    assert (
        record["input_ids"]
        == tokenizer.apply_chat_template(CHAT, chat_template=template)["input_ids"]
    )
    assert [text.lstrip(" ") for text in counted_texts(tokenizer, record)] == [
        it.lstrip(" ") for it in answers
    ]


def test_calls_of_tools_count_and_their_results_do_not(model, tokenizer):
    template = "{{ tools | tojson }}" + CHATML.replace(
        "{{ m.content }}",
        "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}",
    )
    function, tools = {"name": "add", "arguments": {"a": 1}}, [{"name": "add"}]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"ba {STOP} de"},
        {"role": "assistant", "content": "", "tool_calls": [{"function": function}]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "two"},
    ]
    record = convert(model, {"messages": messages, "tools": json.dumps(tools)}, template)
    wanted = tokenizer.apply_chat_template(messages, tools=tools, chat_template=template)
    assert record["input_ids"] == wanted["input_ids"]
    answers = [json.dumps(function), "<think></think>two"]
    assert counted_texts(tokenizer, record) == [f"{it}{STOP}\n" for it in answers]


def test_the_forms_of_one_conversation(model, tokenizer):
    chat = [{"role": "system", "content": "sa"}, *turns("ba", "de", "fi\n\ngo", "ha")]
    ids, labels = marked(tokenizer, chat)
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    for record in [
        {"messages": chat, "prompt": "ba", "text": "ba de"},
        {"messages": [it | {"content": [{"type": "text", "text": it["content"]}]} for it in chat]},
        {"conversations": [{"from": names[it["role"]], "value": it["content"]} for it in chat]},
        {"prompt": chat[:2], "completion": chat[2:]},
        {
            "system": "sa",
            "history": [["ba", "de"]],
            "instruction": "fi",
            "input": "go",
            "output": "ha",
        },
    ]:
        assert convert(model, record) == {"input_ids": ids, "labels": labels}
    for record in [
        {"prompt": chat[:4], "completion": chat[4:]},
        {"messages": [*chat[:2], chat[2] | {"weight": 0}, *chat[3:]]},
    ]:
        assert counted_texts(tokenizer, convert(model, record)) == [f"ha{STOP}\n"]


def test_a_model_without_a_chat_template(model):
    with pytest.raises(InvalidError, match="the-model has no chat template"):
        convert(model, {"messages": CHAT}, None)
    record = convert(model, {"instruction": "ba", "input": "", "output": "de"}, None)
    assert record == {"prompt": "### Instruction:\nba\n\n### Response:\n", "completion": "de"}


@pytest.mark.parametrize(
    ("record", "template", "saying"),
    [
        ({"messages": []}, CHATML, "one or more turns"),
        ({"messages": ["ba"]}, CHATML, "turn 1 .* not an object"),
        ({"messages": CHAT[:1]}, CHATML, "no turn of the assistant"),
        (
            {"messages": [CHAT[0], {"role": "asistant", "content": "a"}]},
            CHATML,
            'turn 2 .*"asistant"',
        ),
        ({"messages": [CHAT[0], {"role": "assistant"}]}, CHATML, 'turn 2 .* no "content"'),
        ({"messages": turns([{"type": "image"}], "a")}, CHATML, "that is text"),
        ({"messages": CHAT, "tools": [{"name": "a"}]}, CHATML, '"tools", which'),
        ({"messages": [CHAT[0], CHAT[1] | {"tool_calls": [{}]}]}, CHATML, "2's tool calls"),
        ({"messages": CHAT}, CHATML.replace("in messages", "in messages[1:]"), "leaves out turn 1"),
        ({"messages": CHAT}, "{{ raise_exception('no way') }}", "refuses it: no way"),
        ({"messages": CHAT}, "{{ (messages | string | length) }}" + CHATML, "cannot tell where"),
        ({"prompt": CHAT[:1], "completion": "a"}, CHATML, '"completion"'),
        ({"instruction": "a", "output": 3}, CHATML, '"output" is not a string'),
        ({"question": "a"}, CHATML, 'this one has \\["question"\\]'),
    ],
)
def test_a_record_that_would_be_learnt_wrongly_is_refused(model, record, template, saying):
    with pytest.raises(DamagedError, match=saying):
        convert(model, record, template)


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def test_a_folder_of_every_form_of_file(model, tokenizer, with_python):
    chats = [conversation(seed) for seed in range(3)]
    records = [{"messages": chat, "id": number} for number, chat in enumerate(chats)]
    lines = Path(write_lines("data/0.jsonl", records)).read_bytes()
    array = json.dumps(records, indent=1)
    files = {
        "1.json": array.encode(),
        "2.json": json.dumps(records).encode("utf-8-sig"),
        "3.jsonl": b"\xef\xbb\xbf" + lines.replace(b"\n", b"\r\n\r\n"),
        "4.jsonl.gz": gzip.compress(lines),
        "5.jsonl.zst": zstd(lines),
        "6.json.xz": lzma.compress(array.replace("\n", " " * 9000 + "\n").encode(), preset=0),
        "7.jsonl.bz2": bz2.compress(lines),
    }
    for name, content in files.items():
        Path("data", name).write_bytes(content)
    table = datasets.Dataset.from_list(records)
    table.to_parquet("data/8.parquet")
    table.save_to_disk("data/9")
    # These are native, but follow a chat, or are in a table.
    datasets.Dataset.from_list([{"text": "ba de"}]).to_parquet("data/a.parquet")
    write_lines("data/b.jsonl", [{"input_ids": [5, 6]}, records[0]])

    data = load("data", model, seq_len=128, no_pack=1)
    wanted = [marked(tokenizer, chat) for chat in chats]
    document = [*tokenizer.encode("ba de"), 0]
    native = [(document, [IGNORED, *document[1:]]), ([5, 6], [IGNORED, 6])]
    assert (data.records(), data.notes) == (wanted * 10 + native + wanted[:1], [])
    assert os.listdir() == ["data"]


def parquet(columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()


GOOD = json.dumps({"text": "ba de"})


@pytest.mark.parametrize(
    ("name", "content", "saying"),
    [
        ("a.jsonl.gz", gzip.compress(f"{GOOD}\n\n{{\n".encode()), "line 3: invalid JSON"),
        ("a.jsonl.gz", gzip.compress(f"{GOOD}\n".encode())[:-4], "cannot be read to its end"),
        ("a.jsonl.zst", zstd(f"{GOOD}\n".encode() * 9)[:-4], "cannot be read to its end"),
        ("a.jsonl", f'{GOOD}\n{{"text": "caf\xe9"}}'.encode("latin-1"), "line 2: invalid UTF-8"),
        ("a.jsonl", GOOD.encode("utf-16"), "line 1: .*UTF-16"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', 'line 1: "text" is given twice'),
        ("a.jsonl", b'{"text": "a\\ud83d"}', "line 1: .*half of a surrogate"),
        ("a.json", f"[\n{GOOD},\n\n7]".encode(), "line 4, record 2: .*JSON object"),
        ("a.json", f"[\n{GOOD},\n{GOOD}".encode(), "line 3, .*closing bracket"),
        ("a.json", f"[\n{GOOD},\n]".encode(), "line 3, record 2: invalid JSON"),
        ("a.json", f"[{GOOD}]\n[{GOOD}]".encode(), "line 2, .*more text"),
        ("a.parquet", parquet({"question": ["a"]}), 'row 1: .*this one has \\["question"'),
        ("a.parquet", b"PAR1\x15 cut short", "not a whole Parquet"),
    ],
    ids=itertools.count(),
)
def test_a_bad_file_leaves_no_output(model, name, content, saying):
    Path(name).write_bytes(content)
    with pytest.raises(DamagedError, match=f"^{name}: {saying}"):
        prepare._write_one_file([name], str(model), Path("out.jsonl"))
    assert os.listdir() == [name]


@pytest.mark.parametrize(("ids", "saying"), [(None, "a record needs"), ([VOCAB], "outside")])
def test_a_bad_row_whether_python_or_the_library_finds_it(model, with_python, ids, saying):
    datasets.Dataset.from_dict({"input_ids": [[1, 2], [3, 4], ids]}).to_parquet("a.parquet")
    refused("a.parquet", model, status=DAMAGED, saying=["a.parquet: row 3: ", saying])
    assert os.listdir() == ["a.parquet"]


def test_without_the_package_the_message_gives_a_command_that_works(model, tokenizer, monkeypatch):
    write_lines("a.jsonl", [{"messages": CHAT}])
    command = f"python3 -m coloshard.prepare --model {model} a.jsonl -o prepared.jsonl"
    Path("coloshard.py").write_text("open('imported', 'w')")
    monkeypatch.setenv("PYTHONPATH", "")
    for python, cause in [("absent", "No such file"), (sys.executable, "No module named")]:
        monkeypatch.setenv("COLOSHARD_PYTHON", python)
        refused("a.jsonl", model, status=UNSUPPORTED, saying=[cause, command])
    os.remove("coloshard.py")
    assert os.listdir() == ["a.jsonl"]

    subprocess.run([sys.executable, *command.split()[1:]], env=os.environ | WITH_PYTHON, check=True)
    assert load("prepared.jsonl", seq_len=128).records() == [marked(tokenizer, CHAT)]
