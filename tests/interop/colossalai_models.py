"""Fills models that are lazy under ColossalAI, or wrapped by its Gemini, on two CPU ranks.

It runs with the older transformers that ColossalAI needs. test_materialize_colossalai.py starts it.
"""

# ruff: noqa: E402
import contextlib
import functools
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

import coloshard
from support import forked_ranks

# ColossalAI imports optimizers that need a GPU, and derives classes from them.
sys.modules["galore_torch"] = mock.Mock(GaLoreAdamW=object, GaLoreAdafactor=object)
for part in ["", ".functional", ".nn", ".optim", ".optim.optimizer"]:
    sys.modules[f"bitsandbytes{part}"] = mock.MagicMock(
        __version__="0.45.0", __spec__=None, Optimizer2State=torch.optim.Optimizer
    )

from colossalai.accelerator import get_accelerator
from colossalai.booster import Booster
from colossalai.booster.plugin import GeminiPlugin, LowLevelZeroPlugin
from colossalai.lazy import LazyInitContext, LazyTensor
from colossalai.zero.gemini.chunk import Chunk

TOKENS = torch.tensor([[1, 5, 60, 42, 7, 3]])
SIZES = {"vocab_size": 67, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, intermediate_size=44)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, n_positions=16)),
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(**SIZES, intermediate_size=44, max_position_embeddings=16)
    ),
}


def without_a_gpu():
    """Gemini asks for streams and pinned memory, and uploads chunks. None of it changes values."""
    for owner in [torch.cuda, type(get_accelerator())]:
        owner.Stream = owner.current_stream = owner.synchronize = mock.Mock()
        owner.stream = mock.Mock(return_value=contextlib.nullcontext())
        owner.current_device = mock.Mock(return_value="cpu")
    empty = torch.empty
    torch.empty = functools.wraps(empty)(lambda *args, pin_memory=False, **kw: empty(*args, **kw))
    access = Chunk.access_chunk

    def upload_and_access(chunk, **options):
        if not chunk.is_gathered and chunk.cuda_shard is None:
            chunk.cuda_shard = chunk.cpu_shard.clone()
        return access(chunk, **options)

    Chunk.access_chunk = upload_and_access


def saved(name):
    return type(MODELS[name]()).from_pretrained(name).eval()


def lazy(name):
    with LazyInitContext():
        model = MODELS[name]()
    assert all(isinstance(it, LazyTensor) for it in model.parameters())
    return model.eval()


def gemini(model, **options):
    chunks = {"search_range_m": 0.01, "min_chunk_size_m": 0.01, "hidden_dim": 32}
    plugin = GeminiPlugin(precision="bf16", chunk_init_device="cpu", **chunks, **options)
    return Booster(plugin=plugin).boost(model)[0]


def fills_a_lazy_model(name):
    model, expected = lazy(name), saved(name)
    held_by_an_optimizer = list(model.parameters())
    assert coloshard.materialize(model, name).problems() == ""
    assert list(map(id, model.parameters())) == list(map(id, held_by_an_optimizer))
    assert all(type(it) is torch.nn.Parameter and it.requires_grad for it in model.parameters())
    assert not any(isinstance(it, LazyTensor) for it in model.buffers())
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(model(TOKENS).logits, expected(TOKENS).logits)


def a_mismatch_leaves_it_lazy():
    model = lazy("llama")
    with pytest.raises(coloshard.MismatchError):
        coloshard.materialize(model, "gpt2")
    assert all(isinstance(it, LazyTensor) for it in [*model.parameters(), *model.buffers()])
    coloshard.materialize(model, "llama")


def assert_computes_as(wrapped, expected):
    """The reference is a model that had its values before Gemini wrapped it."""
    reference = gemini(expected)
    with torch.no_grad():
        assert torch.equal(wrapped(TOKENS).logits, reference(TOKENS).logits)


def fills_gemini(name, setting=""):
    model, expected = lazy(name), saved(name)
    model.get_input_embeddings().weight.requires_grad_(setting != "frozen")
    wrapped = gemini(model, master_weights=setting != "no_masters")
    chunks = wrapped.chunk_manager.get_chunks(wrapped.fp16_params)
    if setting in ("evaluated", "gathered"):
        with torch.no_grad():
            wrapped(TOKENS)
        assert all(it.cuda_shard is not None for it in chunks)
    if setting == "gathered":
        wrapped.chunk_manager.access_chunk(chunks[0])
    result = coloshard.materialize(wrapped, "llama.pt" if setting == "pickled" else name)
    assert result.problems() == "" and result.untouched == ()
    if not setting:  # half of the working weights and of the masters, give or take a chunk
        assert result.bytes < 0.8 * 6 * expected.num_parameters()
    assert len(wrapped.fp32_params) == len(wrapped.fp16_params) * (setting != "no_masters")
    for working, master in zip(wrapped.fp16_params, wrapped.fp32_params, strict=False):
        chunk = wrapped.chunk_manager.get_chunk(master)
        shards = [chunk.payload] if chunk.is_gathered else [None] * dist.get_world_size()
        if not chunk.is_gathered:
            dist.all_gather_object(shards, chunk.payload)
        place = chunk.tensors_info[master]
        want = expected.get_parameter(wrapped.param2name[working]).flatten()
        assert torch.equal(torch.cat(shards)[place.offset : place.end], want)
    assert_computes_as(wrapped, expected)


def boosting_does_not_reload_the_pretrained_folder():
    with LazyInitContext():
        model = transformers.LlamaForCausalLM.from_pretrained("llama")
    coloshard.materialize(model, "doubled.safetensors")
    expected = saved("llama")
    expected.load_state_dict(load_file("doubled.safetensors"))
    assert_computes_as(gemini(model), expected)


def refuses_what_would_stay_stale():
    with pytest.raises(coloshard.UnsupportedError, match="what booster.boost returned"):
        coloshard.materialize(gemini(lazy("llama")).unwrap(), "llama")
    zero = Booster(plugin=LowLevelZeroPlugin(precision="bf16")).boost(MODELS["llama"]())[0]
    with pytest.raises(coloshard.UnsupportedError, match="LowLevelZeroModel.* before booster"):
        coloshard.materialize(zero, "llama")


if __name__ == "__main__":
    without_a_gpu()
    for name, build in MODELS.items():
        model = build()
        for parameter in model.parameters():
            parameter.data.normal_(0, 0.3)
        model.save_pretrained(name)
    weights = load_file("llama/model.safetensors")
    torch.save(weights, "llama.pt")
    save_file({name: 2 * it for name, it in weights.items()}, "doubled.safetensors")
    forked_ranks.run_cases(globals())
