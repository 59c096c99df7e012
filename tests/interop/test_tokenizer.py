"""Token ids, whole and cut into pieces, against the `tokenizers` library and transformers."""

import functools
import json
import random
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2_WORDS

from support.edits import BAD_DOWNLOADS
from support.tokenizing import (
    MIXED,
    ORDINARY,
    assert_refused,
    assert_same_ids,
    random_texts,
    tokenize,
)
from support.vocabulary import prose

LLAMA3_WORDS = QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
SPECIALS = ["<unk>", "<s>", "</s>"]
ADDED = [
    AddedToken("<mask>", lstrip=True, normalized=False),
    AddedToken("<|user|>", rstrip=True, normalized=False),
    AddedToken("<|user|>x", lstrip=True, rstrip=True, normalized=True),
    AddedToken("ing", single_word=True, normalized=False),
    AddedToken("Cafe\u0301 au", normalized=True),
    AddedToken("[中\0]", single_word=True, normalized=True),
]
TOKENS = SPECIALS + [token.content for token in ADDED]
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
BYTE_WORDS = pre.ByteLevel(add_prefix_space=False)
BEGIN = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
FALLBACK = {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}


def words(pattern):
    return pre.Sequence([pre.Split(Regex(pattern), "isolated"), BYTES])


def metaspace(scheme, split=False):
    return {"pre_tokenizer": pre.Metaspace(prepend_scheme=scheme, split=split), "model": FALLBACK}


FAMILIES = {
    "gpt2": {"pre_tokenizer": BYTE_WORDS, "post_processor": processors.ByteLevel()},
    "roberta": {
        "pre_tokenizer": pre.ByteLevel(add_prefix_space=True),
        "post_processor": processors.RobertaProcessing(("</s>", 2), ("<s>", 1)),
    },
    "llama2": {
        "normalizer": normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        ),
        "model": FALLBACK,
        "post_processor": BEGIN,
    },
    "mistral": {**metaspace("first"), "post_processor": BEGIN},
    "metaspace-always": metaspace("always", split=True),
    "metaspace-never": metaspace("never"),
    "tekken": {"pre_tokenizer": words(TEKKEN_WORDS), "model": {"ignore_merges": True}},
    "llama3": {
        "pre_tokenizer": words(LLAMA3_WORDS),
        "model": {"ignore_merges": True},
        "post_processor": processors.Sequence([processors.ByteLevel(), BEGIN]),
    },
    "qwen2": {"normalizer": normalizers.NFC(), "pre_tokenizer": words(QWEN2_WORDS)},
    "smollm2": {"pre_tokenizer": pre.Sequence([pre.Digits(individual_digits=True), BYTE_WORDS])},
}


@functools.cache
def trained(byte_level, within_words=False):
    """Merges learned from unsplit text, which cross every boundary that a step might miss, or else
    only within words and numbers, like SentencePiece's."""
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = BYTES
    else:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        if within_words:
            tokenizer.pre_tokenizer = pre.Split(Regex(r"▁?[\p{L}\p{M}]+|\p{N}|\n"), "isolated")
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        special_tokens=SPECIALS + ([] if byte_level else [f"<0x{b:02X}>" for b in range(256)]),
        initial_alphabet=pre.ByteLevel.alphabet() if byte_level else [],
        max_token_length=8,
        show_progress=False,
    )
    tokenizer.train_from_iterator([prose(300), *random_texts(1500, any_char=0, seed=1)], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def save(model=None, added=ADDED, within_words=False, **steps):
    """Writes tokenizer.json here, and returns the library's reading of it."""
    model = model or {}
    vocabulary, merges = trained("ByteLevel" in str(steps.get("pre_tokenizer")), within_words)
    if model.get("ignore_merges"):
        merges = merges[::2]  # so that merging does not reach every token
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, **model))
    for name, step in steps.items():
        setattr(tokenizer, name, step)
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.add_tokens(added)
    tokenizer.save("tokenizer.json")
    return library(".")


def library(folder):
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    return lambda text: tokenizer.encode(text).ids


def write(name, value):
    Path(name).write_text(json.dumps(value))


def edit(path, value):
    """Sets the member of tokenizer.json at a dotted path."""
    parent = description = json.loads(Path("tokenizer.json").read_text())
    *outer, last = path.split(".")
    for key in outer:
        parent = parent[key]
    parent[last] = value
    write("tokenizer.json", description)


def assert_cuts_ordinary_text(folder, encode):
    texts = [text * 40 for text in ORDINARY.values()]
    assert_same_ids(folder, encode, texts, windows=[100])
    for text, pieces in zip(texts, tokenize(folder, texts, window=100)[1], strict=True):
        assert len(pieces) >= len(text.encode()) // 100, text[:50]


@pytest.mark.parametrize("added", [[], ADDED], ids=["plain", "added"])
@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, added):
    encode = save(**FAMILIES[family], added=added)
    assert_same_ids(".", encode, ["", " ", MIXED, *random_texts(400, TOKENS)])


@pytest.mark.parametrize("family", FAMILIES)
def test_ordinary_text_has_cuts(family):
    assert_cuts_ordinary_text(".", save(**FAMILIES[family], added=[], within_words=True))


@pytest.mark.parametrize("family", ["gpt2", "llama2", "llama3"])
def test_long_runs(family):
    letters = "".join(random.Random(0).choices("aeinst", k=200_000))
    texts = [letters, " " * 100_000 + "a", "\n" * 50_000, "7" * 50_000]
    assert_same_ids(".", save(**FAMILIES[family]), texts, windows=[0, 30_000])


def test_letters_numbers_and_normal_forms_of_all_unicode():
    codes = [*range(0x3400), *range(0xA000, 0xAD00), *range(0xF900, 0x20000)]
    chars = [chr(code) for code in [*codes, *range(0x20000, 0x33000, 61)]]
    texts = ["".join(chars[at : at + 500]) for at in range(0, len(chars), 500)]
    for pattern in [r"\p{L}+", r"[^\p{N}\p{M}\p{Lu}]+", r"\s", r"\S+"]:
        encode = save(FALLBACK, pre_tokenizer=pre.Split(Regex(pattern), "removed"))
        assert_same_ids(".", encode, texts, windows=[0])
    encode = save(FALLBACK, normalizer=normalizers.NFKC())
    assert_same_ids(".", encode, ["\u0345".join(text) for text in texts], windows=[0])


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", BEHAVIORS)
def test_split(behavior, invert):
    for pattern in [" ", "'s", Regex(r"[\d\u4e2d]|\s+$|^."), Regex("e*")]:
        encode = save(FALLBACK, pre_tokenizer=pre.Split(pattern, behavior, invert))
        assert_same_ids(".", encode, random_texts(100, TOKENS, any_char=0))


def test_random_sequences_of_steps():
    rewrites = [
        *[normalizers.NFC(), normalizers.NFD(), normalizers.NFKC(), normalizers.NFKD()],
        *[normalizers.Lowercase(), normalizers.Strip(), normalizers.Strip(left=False)],
        *[normalizers.Prepend("▁"), normalizers.Replace(" ", "▁"), normalizers.Replace("\r", "")],
        *[normalizers.Replace("'s", "z"), normalizers.Replace(Regex(" {2,}"), " ")],
    ]
    splits = [
        *[pre.Whitespace(), pre.WhitespaceSplit(), pre.Digits(False), pre.Digits(True)],
        *[pre.Punctuation(behavior) for behavior in BEHAVIORS],
        *[pre.Metaspace(), pre.Metaspace(prepend_scheme="never", split=False)],
        *[BYTES, BYTE_WORDS, pre.ByteLevel(add_prefix_space=True), words(LLAMA3_WORDS)],
    ]
    unknowns = [FALLBACK, {}, {"unk_token": "<unk>"}, {"unk_token": "<unk>", "fuse_unk": True}]
    for seed in range(40):
        rng = random.Random(seed)
        first = [pre.Metaspace(prepend_scheme="first")] * (seed % 4 == 0)
        encode = save(
            rng.choice(unknowns),
            normalizer=normalizers.Sequence(rng.sample(rewrites, rng.randrange(4))),
            pre_tokenizer=pre.Sequence(first + rng.sample(splits, rng.randrange(3))),
        )
        assert_same_ids(".", encode, random_texts(100, TOKENS, any_char=0, seed=seed))


def test_merges_as_strings_and_old_metaspace():
    encode = save(**metaspace("always", split=True))
    edit("model.merges", [" ".join(merge) for merge in trained(False)[1]])
    edit("pre_tokenizer", {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True})
    assert "\\u0000" in Path("tokenizer.json").read_text()
    assert_same_ids(".", encode, random_texts(200, TOKENS))


def save_vocabulary_and_merges():
    vocabulary, merges = trained(True)
    write("vocab.json", vocabulary)
    lines = ["#version: 0.2", *map(" ".join, merges)]
    Path("merges.txt").write_text("\n".join(lines) + "\n")
    return len(vocabulary)


def assert_same_as_transformers():
    reference = transformers.AutoTokenizer.from_pretrained(Path.cwd())
    assert_same_ids(".", reference.encode, random_texts(300, [*TOKENS, "<|endoftext|>", "<pad>"]))
    assert tokenize(".")[0]["end"] == reference.eos_token_id


@pytest.mark.parametrize("prefix_space", [False, True])
def test_opt(prefix_space):
    size = save_vocabulary_and_merges()
    end = {"content": "</s>", "lstrip": False, "rstrip": True, "normalized": True}
    write("config.json", {"model_type": "opt"})
    settings = {"add_bos_token": True, "add_prefix_space": prefix_space, "unk_token": "<unk>"}
    write("tokenizer_config.json", {**settings, "eos_token": {**end, "__type": "AddedToken"}})
    write("special_tokens_map.json", {"bos_token": end, "eos_token": end, "pad_token": "<pad>"})
    write("added_tokens.json", {"<|user|>": size + 1, "<mask>": size})
    assert_same_as_transformers()
    assert tokenize(".")[0]["before"] == [2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_vocabulary_and_merges_as_an_editor_leaves_them(encoding):
    save_vocabulary_and_merges()
    write("config.json", {"model_type": "gpt2"})
    reference = transformers.AutoTokenizer.from_pretrained(Path.cwd())
    for path in map(Path, ["vocab.json", "merges.txt"]):
        text = path.read_text().replace("\n", " \t\n") + "\n  \n"
        path.write_text(text, encoding=encoding, newline="\r\n")
    assert_same_ids(".", reference.encode, random_texts(30, TOKENS))


@pytest.mark.parametrize("model_type", ["gpt2", "qwen2"])
def test_vocabulary_and_merges_with_listed_tokens(model_type):
    size = save_vocabulary_and_merges()
    write("config.json", {"model_type": model_type})
    listed = {size + 1: {"content": "<mask>", "lstrip": True}, size: {"content": "<|user|>"}}
    write("tokenizer_config.json", {"added_tokens_decoder": listed, "add_eos_token": True})
    assert_same_as_transformers()


def test_settings_add_to_tokenizer_json():
    save(**FAMILIES["llama3"], added=[])
    listed = {len(trained(True)[0]): {"content": "<|user|>", "rstrip": True, "special": True}}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": listed}
    roles = {"eos_token": "<|user|>", "pad_token": "<pad>", "extra_special_tokens": ["<mask>"]}
    write("tokenizer_config.json", {**settings, **roles, "add_bos_token": False})
    assert_same_as_transformers()


def test_end_token():
    save(**FAMILIES["gpt2"])
    assert tokenize(".")[0]["end"] == -1
    for name, content, end in [
        ("config.json", {"eos_token_id": 7}, 7),
        ("config.json", {"eos_token_id": [9, 7]}, 9),
        ("special_tokens_map.json", {"eos_token": {"content": "<s>"}}, 1),
        ("tokenizer_config.json", {"eos_token": "</s>", "added_tokens_decoder": {}}, 2),
    ]:
        write(name, content)
        assert tokenize(".")[0]["end"] == end


def split_by(regex):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"}


@pytest.mark.parametrize(
    ("path", "value", "name"),
    [
        ("model.type", "Unigram", "Unigram"),
        ("model.type", "WordPiece", "WordPiece"),
        ("model.dropout", 0.1, "dropout"),
        ("model.end_of_word_suffix", "</w>", "end_of_word_suffix"),
        ("normalizer", {"type": "Precompiled"}, "Precompiled"),
        ("normalizer", {"type": "Sequence", "normalizers": [{"type": "NFC"}] * 40}, "steps"),
        ("pre_tokenizer", {"type": "UnicodeScripts"}, "UnicodeScripts"),
        ("pre_tokenizer", split_by(r"\w+"), r"\w"),
        ("pre_tokenizer", split_by(r"\d{1,3}+"), "{1,3}+"),
        ("pre_tokenizer", split_by("[a-z&&[^b]]"), "&&"),
        ("post_processor", {"type": "Novel"}, "Novel"),
    ],
)
def test_unsupported_is_refused_by_name(path, value, name):
    save(**FAMILIES["gpt2"])
    edit(path, value)
    assert_refused(".", "tokenizer.json", name, "token files")


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("model", None, "model"),
        ("model.vocab", [], "vocabulary"),
        ("model.vocab.a", -1, '"a"'),
        ("model.vocab.a", 1, "also has the id 1"),
        ("model.merges", [["a"]], "merge 1"),
        ("model.merges", ["a absent"], "absent"),
        ("model.fuse_unk", "yes", "fuse_unk"),
        ("added_tokens", [{"id": 3}], "content"),
        ("pre_tokenizer", split_by("(a"), "pattern is invalid"),
        ("pre_tokenizer", {"type": "Metaspace", "replacement": ""}, "one character"),
        ("post_processor", {"type": "RobertaProcessing", "cls": [], "sep": []}, "id"),
    ],
)
def test_malformed_is_explained(path, value, cause):
    save(**FAMILIES["gpt2"])
    edit(path, value)
    assert_refused(".", "tokenizer.json", cause)


def test_folder_without_a_usable_tokenizer():
    assert_refused(".", "no tokenizer", "token files")
    Path("tokenizer.model").write_bytes(b"\n\x0e")
    assert_refused(".", "tokenizer.model", "tokenizer.json", "token files")
    save_vocabulary_and_merges()
    Path("merges.txt").write_text("#version: 0.2\nthree in line\n")
    assert_refused(".", "merges.txt", "line 2")
    for cause, text in BAD_DOWNLOADS.items():
        Path("merges.txt").write_text(text)
        assert_refused(".", "merges.txt", cause)
    Path("merges.txt").write_text("#version: 0.2\n", encoding="utf-16")
    assert_refused(".", "merges.txt", "UTF-16", "iconv")
    Path("merges.txt").unlink()
    assert_refused(".", "merges.txt")
    write("tokenizer_config.json", {"tokenizer_class": "CLIPTokenizer"})
    assert_refused(".", "CLIPTokenizer", "token files")
    Path("tokenizer.json").write_text('{"model": ')
    assert_refused(".", "tokenizer.json", "ends too soon|unexpected")
    Path("tokenizer.json").write_text(BAD_DOWNLOADS["LFS"])
    assert_refused(".", "tokenizer.json", "git lfs pull")


def test_runaway_steps_fail():
    save(normalizer=normalizers.Sequence([normalizers.Replace("a", "a" * 50)] * 9), added=[])
    assert_refused(".", "times as long", texts=["a"])
    save(pre_tokenizer=pre.Split(Regex("(a|aa)+$"), "isolated"))
    assert_refused(".", "pattern fails", texts=["a" * 80 + "b"])


@pytest.mark.real_models
@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published(model):
    def link(*names):
        for name in names:
            cached = huggingface_hub.try_to_load_from_cache(model, name)
            Path(name).symlink_to(cached or huggingface_hub.hf_hub_download(model, name))

    texts = [MIXED, *random_texts(1000, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])]
    link("config.json", "tokenizer_config.json", "vocab.json", "merges.txt")
    reference = transformers.AutoTokenizer.from_pretrained(Path.cwd())
    assert_same_ids(".", reference.encode, texts)
    link("tokenizer.json")
    encode = library(".")
    assert_same_ids(".", encode, texts)
    assert_cuts_ordinary_text(".", encode)
    assert tokenize(".")[0]["end"] == reference.eos_token_id
