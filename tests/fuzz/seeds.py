"""Usage: python -m fuzz.seeds FOLDER. Writes small valid inputs into a folder for each target.

The files come from PyTorch, safetensors, transformers, tokenizers and coloshard. Lengths and
checksums are then cleared, so that repair.c fills them in for each mutant.
"""

import io
import json
import os
import re
import struct
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from fuzz.rank_seeds import rank_seeds
from support import csz, families, tiny
from support.command import run

SIZES = {"vocab_size": 4, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
GPT2 = {"model_type": "gpt2", "n_positions": 2, "n_inner": 2} | SIZES
LEGACY = {"_use_new_zipfile_serialization": False}
PATTERN = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}]+|\s+(?!\S)|\u00e9$|\s+"


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


def one_line_header(data):
    """Clears the length of a safetensors header, and ends the header with a line feed."""
    end = 8 + int.from_bytes(data[:8], "little")
    return bytes(8) + data[8:end].rstrip() + b"\n" + data[end:]


def loose_blocks(data):
    magic, version, _, count = csz.PREAMBLE.unpack_from(data)
    index = csz.PREAMBLE.size + 8 + int.from_bytes(data[csz.PREAMBLE.size :][:8], "little")
    first = index + count * csz.ENTRY.size
    entries = [
        csz.ENTRY.pack(values_end, (end - first) % (len(data) - first), 0, *grouping)
        for values_end, end, _, *grouping in csz.ENTRY.iter_unpack(data[index:first])
    ]
    header = one_line_header(data[csz.PREAMBLE.size : index])
    return csz.PREAMBLE.pack(magic, version, 0, count) + header + b"".join(entries) + data[first:]


def loosened(name, data):
    if name.endswith(".safetensors"):
        return one_line_header(data)
    if name.endswith(".csz"):
        return loose_blocks(data)
    if name.startswith("rank-"):
        record = json.loads(data)
        del record["checkpoint"]
        return compact(record | {"files": {file: {} for file in record["files"]}})
    return compact(json.loads(data)) if name.endswith(".json") else data


def files_of(folder, loosen=True):
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    return {name: loosened(name, data) if loosen else data for name, data in files.items()}


def weights():
    return {"a.w": torch.randn(4, 2).bfloat16(), "b": torch.arange(3), "s": torch.tensor(1.5)}


def tensor_file(tensors):
    return one_line_header(safetensors.torch.save(tensors, {"format": "pt"}))


def source(name, tensors):
    safetensors.torch.save_file(tensors, f"{name}.safetensors")
    return f"{name}.safetensors"


def gpt2():
    if not Path("gpt2").exists():
        config = transformers.AutoConfig.for_model(**GPT2, bos_token_id=0, eos_token_id=0)
        transformers.GPT2LMHeadModel(config).half().save_pretrained("gpt2", max_shard_size=200)
        Path("gpt2/generation_config.json").unlink()
        Path("gpt2/config.json").write_bytes(compact(GPT2))
    return "gpt2"


def torch_file(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def safetensors_seeds():
    yield {"model.safetensors": tensor_file(weights())}
    yield {"model.safetensors": safetensors.torch.save({"w": torch.ones(2, 1, 3)})}
    odd = {"e": torch.zeros(0, 2), "\u00e9\n": torch.ones(2).bool(), "c": torch.ones(1).cfloat()}
    yield {"model.safetensors": tensor_file(odd)}
    fp4 = torch.ones(6, 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    yield {"model.safetensors": tensor_file({"w": fp4})}
    fp8 = {"x.weight": torch.randn(4, 4).to(torch.float8_e4m3fn)}
    quantized = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [2, 2]}}
    yield {
        "model.safetensors": tensor_file(fp8 | {"x.weight_scale_inv": torch.ones(2, 2)}),
        "config.json": compact(quantized),
    }
    dcp.save(weights(), storage_writer=dcp.HuggingFaceStorageWriter("hf", save_distributed=True))
    yield files_of("hf")


def index_seeds():
    yield files_of(gpt2())
    for stem, suffix, save in [
        ("model", "safetensors", tensor_file),
        ("pytorch_model", "bin", lambda part: torch_file(part, **LEGACY)),
    ]:
        places = {"a": f"1.{suffix}", "b": f"2.{suffix}"}
        index = compact({"metadata": {"total_size": 16}, "weight_map": places})
        parts = {file: save({name: torch.ones(2)}) for name, file in places.items()}
        yield {f"{stem}.{suffix}.index.json": index} | parts
    for name in ["gpt2", "opt-350m", "llama-tied", "qwen3", "phi3", "neox", "bloom"]:
        variant = families.VARIANTS[name]
        settings = variant.settings | SIZES | {"num_key_value_heads": 2, "pad_token_id": 0}
        config = transformers.AutoConfig.for_model(variant.model_type, **settings)
        yield {"config.json": compact(config.to_diff_dict())}
    for name in ["deepseek_v3", "gpt_oss", "gemma4_text", "qwen3_5_moe", "llama4"]:
        yield {"config.json": compact(tiny.tiny_config(name).to_diff_dict())}
    for kind in ["yarn", "llama3", "dynamic"]:
        rope = {"rope_type": kind, "factor": 2.0, "original_max_position_embeddings": 8}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
        settings = {"model_type": "mistral", "intermediate_size": 2, "num_key_value_heads": 1}
        yield {"config.json": compact(settings | SIZES | {"rope_scaling": rope})}
    settings = {"peft_type": "LORA", "r": 1, "lora_alpha": 2, "use_rslora": False}
    settings |= {"rank_pattern": {"q": 1}, "alpha_pattern": {"^a.*q": 4}, "fan_in_fan_out": False}
    shapes = {"A": (1, 2), "B": (3, 1)}
    factors = {f"base_model.model.a.q.lora_{k}.weight": torch.ones(v) for k, v in shapes.items()}
    yield {
        "model.safetensors": tensor_file({"a.q.weight": torch.ones(3, 2)}),
        "adapter/adapter_config.json": compact(settings),
        "adapter/adapter_model.safetensors": tensor_file(factors),
    }


def manifest_seeds():
    small = source("small", weights())
    fused = {"a.w": {"split": ["S10", "R"], "sections": [2, 2], "head_size": 1}}
    Path("fused.json").write_bytes(compact(fused))
    for number, options in enumerate(
        ["1 --master", "2", "1x2 --layout fused.json", "2 --compress"]
    ):
        run(f"distribute {small} --mesh {options} -o shards-{number}")
        yield files_of(f"shards-{number}")
    run(f"distribute {small} --mesh 1 -o exact")
    yield files_of("exact", loosen=False)
    run(f"distribute {gpt2()} --mesh 1 -o tied")
    yield files_of("tied")
    files = files_of("shards-0")
    train = dict.fromkeys(["step", "updates", "loss_scale", "clean_steps", "samples"], 2)
    train |= {"data": "0123abcd", "order": "0123abcd", "global_batch": 1, "lr": 0.5}
    manifest = json.loads(files["coloshard.json"]) | {"train": train}
    yield files | {"coloshard.json": compact(manifest)}


def zip_seeds():
    for value in [{"w": torch.ones(2)}, weights()]:
        data = torch_file(value)
        yield {"model.pt": data}
        # PyTorch itself writes a CRC-32 of zero when it is told not to compute them.
        yield {"model.pt": re.sub(rb"(?s)(PK\x01\x02.{12}).{4}", rb"\1" + b"\0" * 4, data)}


def zero_files(stage):
    """The entries of a DeepSpeed checkpoint that are read, for one rank."""
    flat = torch.ones(4)
    inner = {"state": {0: {"exp_avg": flat, "exp_avg_sq": flat, "step": 2}}}
    scaler = {"cur_scale": 8.0, "cur_iter": 2, "scale_window": 4, "last_overflow_iter": 0}
    optimizer = {"zero_stage": stage, "partition_count": [1], "loss_scaler": scaler}
    model = {"module": {"w": torch.ones(2, 2).half(), "b": flat}, "buffer_names": ["b"]}
    model |= {"param_shapes": [{"w": torch.Size([2, 2])}], "shared_params": {"v": "w"}}
    if stage == 3:
        optimizer |= {"fp32_flat_groups": [flat], "optimizer_state_dict": inner}
        model |= {"frozen_param_shapes": {"f": flat.shape}, "frozen_param_fragments": {"f": flat}}
    else:
        optimizer |= {"single_partition_of_fp32_groups": [flat], "base_optimizer_state": inner}
    rank = "zero_pp_rank_0_"
    values = {
        f"{rank}mp_rank_00_optim_states.pt": {"optimizer_state_dict": optimizer},
        f"{rank if stage == 3 else ''}mp_rank_00_model_states.pt": model | {"global_steps": 2},
    }
    return {name: torch_file(value, **LEGACY) for name, value in values.items()}


def universal_files(stage):
    flat = torch.ones(4)
    values = dict.fromkeys(
        ["fp32", "exp_avg", "exp_avg_sq"], flat if stage == 3 else {"param": flat.view(2, 2)}
    )
    values = {f"zero/w/{name}.pt": value for name, value in (values | {"step": 2}).items()}
    values["zero/optimizer_state.pt"] = {"param_groups": [{"step": 2}]}
    states = {name: data for name, data in zero_files(stage).items() if "model" in name}
    return states | {name: torch_file(value, **LEGACY) for name, value in values.items()}


def stage_0_files(is_fused):
    master = torch.ones(4) if is_fused else torch.ones(2, 2)
    state = {0: {"exp_avg": master, "exp_avg_sq": master, "step": 2}}
    optimizer = {"optimizer_state_dict": {"state": state, "param_groups": [{"params": [0]}]}}
    optimizer |= {"fp32_groups_flat": [master]} if is_fused else {"fp32_groups": [[master]]}
    module = dict.fromkeys(["w", "tied"], torch.ones(2, 2).half()) | {"b": torch.zeros(2).half()}
    states = {"module": module, "optimizer": optimizer, "global_steps": 2}
    return {"mp_rank_00_model_states.pt": torch_file(states, **LEGACY)}


def autotp_files():
    def share(rank):
        return {"pieces": [{"shape": [2, 2], "source": [2 * rank, [4, 1]], "dest": [0, [2, 1]]}]}

    affine = {"^a$": {"logical_shape": [2, 4], "ranks": {rank: share(rank) for rank in range(2)}}}
    info = {
        "affine_map": {"version": 1, "params": affine},
        "tp_replicated_parameter_patterns": ["^b$"],
        "parameter_with_row_parallelism_patterns": ["^c$"],
        "parameter_with_sub_params": [{"patterns": ["^d$", "^e$"], "shape": [(2, 2), -1]}],
        "sub_param_shard_widths": {"^e$": [[1, 1], [1, 1]]},
    }
    module = dict.fromkeys("abcde", torch.ones(2, 2))
    states = {"module": module, "mp_world_size": 2, "universal_checkpoint_info": info}
    return {f"mp_rank_0{rank}_model_states.pt": torch_file(states, **LEGACY) for rank in range(2)}


def torchtitan_seeds():
    """Meta's two files, and a checkpoint of torchtitan 0.3, whose moments alone are fused."""
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], 4)
    sizes |= {"num_attention_heads": 2, "num_hidden_layers": 1}
    config = {"config.json": compact({"model_type": "llama", **sizes})}
    rows, columns = ["tok_embeddings", "output"], ["attention.wo", "feed_forward.w2"]
    rows += [f"layers.0.attention.w{part}" for part in "qkv"]
    rows += [f"layers.0.feed_forward.w{part}" for part in "13"]
    norms = ["norm", "layers.0.attention_norm", "layers.0.ffn_norm"]

    def share(ranks):
        shapes = dict.fromkeys(rows, (4 // ranks, 4)) | dict.fromkeys(norms, (4,))
        shapes |= {f"layers.0.{name}": (4, 4 // ranks) for name in columns}
        return {f"{name}.weight": torch.ones(shape) for name, shape in shapes.items()}

    files = {f"consolidated.0{rank}.pth": torch_file(share(2), **LEGACY) for rank in range(2)}
    yield files | config | {"params.json": compact({"n_heads": 2})}
    module, state = "layers.0.attention.qkv_linear", share(1)
    for part in "qkv":
        state[f"{module}.w{part}.weight"] = state.pop(f"layers.0.attention.w{part}.weight")
    moments = [f"state.{module}.wqkv.weight.{role}" for role in ["exp_avg", "exp_avg_sq"]]
    state["optimizer"] = {name: torch.ones(12, 4) for name in moments}
    dcp.save(state, checkpoint_id="torchtitan")
    yield files_of("torchtitan") | config


def megatron_files():
    """A root with a tracker. One moment is flattened, as older releases save it."""
    key, norm = "embedding.word_embeddings.weight", "decoder.final_layernorm.weight"
    layer = {
        "self_attention.linear_qkv.weight": (12, 4),
        "self_attention.linear_proj.weight": (4, 4),
    }
    layer |= {"mlp.linear_fc1.weight": (4, 4), "mlp.linear_fc2.weight": (4, 2)}
    layer |= {
        f"{it}.layer_norm_weight": (4,) for it in ["self_attention.linear_qkv", "mlp.linear_fc1"]
    }
    shapes = {f"decoder.layers.{name}": (1, *shape) for name, shape in layer.items()}
    shapes |= {key: (6, 4), "output_layer.weight": (6, 4), norm: (4,)}
    state = {name: torch.ones(shape).bfloat16() for name, shape in shapes.items()}
    state[f"optimizer.state.param.{norm}"] = torch.ones(4)
    state[f"optimizer.state.exp_avg.{key}"] = torch.ones(1, 1, 24)
    dcp.save(state, checkpoint_id="megatron/iter_0000002")
    args = {"num_layers": 1, "apply_layernorm_1p": True, "position_embedding_type": "rope"}
    optimizer = {"optimizer": {"param_groups": [{"step": 2}]}, "grad_scaler": {"scale": 4.0}}
    common = {"args": args, "iteration": 2, "optimizer": {0: optimizer}}
    return files_of("megatron") | {
        "iter_0000002/common.pt": torch_file(common, **LEGACY),
        "iter_0000002/metadata.json": compact({"sharded_backend": "torch_dist"}),
        "latest_checkpointed_iteration.txt": b"2",
        "config.json": compact({"model_type": "llama", "intermediate_size": 2} | SIZES),
    }


def pickle_seeds():
    base = torch.arange(12.0).reshape(3, 4)
    views = {"t": base.t(), "p": torch.nn.Parameter(base[1:, ::2]), "x": base[0].expand(2, 4)}
    extras = {"args": Path("a"), "set": {1}, "n": [None, True, 2**70, -1.5, b"x", (1, 2, 3)]}
    nested = {"model": torch.nn.Linear(2, 1).state_dict(), "step": 300} | extras
    for protocol, value in [(2, weights()), (2, views), (2, nested), (3, views), (5, nested)]:
        yield {"model.pt": torch_file(value, pickle_protocol=protocol, **LEGACY)}
    adam = {"exp_avg": torch.ones(2), "exp_avg_sq": torch.ones(2), "step": torch.tensor(3.0)}
    training = {"model": {"w": torch.ones(2)}, "optimizer": {"state": {"w": adam}}}
    for number, state in enumerate([{"w": base}, training]):
        dcp.save(state, checkpoint_id=f"dcp-{number}")
        yield files_of(f"dcp-{number}")
    yield from map(zero_files, [2, 3])
    yield from torchtitan_seeds()
    yield from map(universal_files, [2, 3])
    yield from map(stage_0_files, [False, True])
    yield autotp_files()
    yield megatron_files()


def layout_seeds():
    tensors = {"a.qkv": torch.ones(8, 2).half(), "a.out": torch.ones(2, 3, 1).half()}
    fused = {"split": ["S10", "R"], "sections": [4, 2, 2], "head_size": 2}
    for rules in [
        {"*.qkv": ["S0", "S1"], "a.out": ["R", "S01", "R"]},
        {"*qkv": fused | {"repeat": [False, True, True]}, "?.[o]ut": ["S1", "R", "S0"]},
        {"a.q*": ["S1", "R"], "a.*v": {"split": ["R", "S1"], "sections": [1, 1]}},
    ]:
        yield {"layout.json": compact(rules), "model.safetensors": tensor_file(tensors)}
    text = json.dumps({"a.qkv": ["S10", "R"]}, indent=1).replace("\n", "\r\n")
    for encoding in ["utf-8-sig", "utf-8"]:
        yield {"layout.json": text.encode(encoding), "model.safetensors": tensor_file(tensors)}


def compressed_seeds():
    steps = torch.arange(96) % 3
    for number, tensors in enumerate(
        [
            {"w": steps.bfloat16().reshape(12, 8)},
            {"a": steps.float(), "b": steps.byte(), "c": torch.randn(2)},
            {"d": steps.double(), "h": steps.half()},
            {"w": torch.randn(400).bfloat16()},
        ]
    ):
        run(f"convert {source(number, tensors)} --compress -o {number}.csz")
        data = Path(f"{number}.csz").read_bytes()
        yield {"model.csz": loose_blocks(data)}
    yield {"model.csz": data}


def bpe(*extra, **options):
    tokens = ["<s>", "</s>", "<unk>", *"athe", "at", "th", "the", *extra]
    vocab = {token: number for number, token in enumerate(tokens)}
    return Tokenizer(models.BPE(vocab, [("a", "t"), ("t", "h"), ("th", "e")], **options))


def tokenizer_files(tokenizer):
    config = compact({"eos_token": "</s>"})
    return {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": config}


def tokenizer_seeds():
    n, p = normalizers, pre_tokenizers
    template = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    for normalizer, pre_tokenizer, post_processor in [
        (n.NFC(), p.ByteLevel(), processors.RobertaProcessing(("</s>", 1), ("<s>", 0))),
        (n.Sequence([n.Prepend("\u2581"), n.Replace(" ", "\u2581")]), None, template),
        (n.Sequence([n.NFKD(), n.Lowercase(), n.Strip()]), p.Metaspace(), None),
        (n.Replace(Regex(" +"), ""), p.Sequence([p.Digits(), p.Punctuation()]), None),
        (None, p.Split(Regex(PATTERN), "isolated"), processors.Sequence([template])),
        (n.NFD(), p.WhitespaceSplit(), processors.BertProcessing(("</s>", 1), ("<s>", 0))),
        (n.NFKC(), p.Sequence([p.Whitespace(), p.Split("a", "merged_with_next")]), None),
    ]:
        tokenizer = bpe("\u0120", "\u2581", "<0x21>", unk_token="<unk>", byte_fallback=True)
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
        tokenizer.post_processor = post_processor
        cat = AddedToken("cat", lstrip=True, single_word=True)
        tokenizer.add_tokens([cat, AddedToken("<s>", special=True)])
        yield tokenizer_files(tokenizer)
    Path("old").mkdir()
    bpe("\u0120", "<|endoftext|>").model.save("old")
    config = {"add_bos_token": True, "bos_token": "<s>"}
    config["added_tokens_decoder"] = {"1": {"content": "</s>", "rstrip": True, "special": True}}
    for name in ["GPT2Tokenizer", "Qwen2Tokenizer"]:
        named = config | {"tokenizer_class": name}
        yield files_of("old") | {"tokenizer_config.json": compact(named)}
    yield files_of("old") | {
        "config.json": compact({"model_type": "gpt2", "eos_token_id": [1]}),
        "special_tokens_map.json": compact({"additional_special_tokens": ["<s>"]}),
        "added_tokens.json": compact({"cat": 12, "hat": 13}),
    }


def tokens_seeds():
    ids = np.arange(12)
    yield {"data.bin": ids.astype("<u2").tobytes()}
    for magic, version, dtype in [(20240520, 1, "<u2"), (20240801, 7, "<u4")]:
        header = struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0")
        yield {"data.bin": header + ids.astype(dtype).tobytes()}
    for array in [ids.astype("u1"), ids.astype(">i4").reshape(2, 6), ids.astype("<u8")]:
        buffer = io.BytesIO()
        np.save(buffer, array)
        yield {"data.npy": buffer.getvalue()}
    tokenizer = tokenizer_files(bpe(unk_token="<unk>"))
    records = [{"text": "the hat \U0001f600", "n": [1, {}]}, {"prompt": "a\n", "completion": "the"}]
    lines = "\r\n\n".join(map(json.dumps, records))
    for encoding in ["utf-8", "utf-8-sig"]:
        yield {"data.jsonl": lines.encode(encoding)} | tokenizer
        yield {"data.txt": "the hat\r\nat \u00e9\U0001f600\r".encode(encoding)} | tokenizer


def s3_seeds():
    yield {"config": b"# x\n[default]\n[profile 'a']\nregion: b\ns3 =\n  region = c\n"}
    yield {"path": b"s3://bucket/a//./b/../c d/"}
    job = {"holder": "0" * 16, "job": "f" * 16, "process": "boot/1/2", "phase": "committed"}
    yield {"lease": compact(job | {"staged": ["a/b", "c"], "removed": ["d"]})}


TARGETS = {
    "safetensors": safetensors_seeds,
    "index": index_seeds,
    "manifest": manifest_seeds,
    "zip": zip_seeds,
    "pickle": pickle_seeds,
    "ranks": rank_seeds,
    "layout": layout_seeds,
    "compressed": compressed_seeds,
    "tokenizer": tokenizer_seeds,
    "tokens": tokens_seeds,
    "s3": s3_seeds,
}


def write(target, folder):
    """Returns the seeds' paths. Leaves other files in the current folder."""
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        seeds = {folder / f"seed-{i}": files for i, files in enumerate(TARGETS[target]())}
    for path, files in seeds.items():
        path.write_bytes(b"".join(f"\n==> {name}\n".encode() + files[name] for name in files))
    return list(seeds)


if __name__ == "__main__":
    root = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in TARGETS:
            write(name, root / name)
