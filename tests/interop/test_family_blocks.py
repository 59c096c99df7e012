"""The ranks' local tensors compute each block's output, which a round trip cannot show.

A rank runs transformers' own module, built for its share of the heads and of the MLPs' width. It
first gathers over dp, as ZeRO-3 does, and the ranks' outputs are summed, as Megatron does."""

import itertools
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.command import run
from support.shards import boxes_of
from support.tiny import auto_class, tiny_config, tiny_model

# The keys of a config that count heads or the width of an MLP.
DIVIDED = re.compile(
    r"(linear_)?num_.*heads|(moe_|shared_|shared_expert_|dense_)?intermediate_size.*"
)
BLOCK = re.compile(r"(.*\.layers\.\d+)\.(self_attn|linear_attn|mlp|feed_forward|block_sparse_moe)")
ROUTED = re.compile(r"\.experts\.(?!e_score)")
ADDED_ONCE = re.compile(r"(o_proj\.|down_proj[._]|c_proj\.)bias$")
SHARED_OUTPUT = re.compile(r"shared_(experts?|mlp)\.down_proj")
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def local_tensors(folder, rank):
    """Each tensor's boxes, joined along the one dimension in which they differ."""
    placed = {}
    for path in sorted(Path(folder).glob(f"rank-{rank:05}-part-*.safetensors")):
        for name, box in load_file(path).items():
            placed.setdefault(name, []).append(box)
    joined = {}
    for name, boxes in boxes_of(folder, rank).items():
        first, last = boxes[0][0], boxes[-1][0]
        dim = next((d for d in range(len(first)) if first[d] != last[d]), 0)
        joined[name] = torch.cat(placed[name], dim)
    return joined


class Job:
    """Shards on a mesh of two stages, and what each index of ep and tp computes with."""

    def __init__(self, folder, ep, tp):
        self.ep, self.tp = ep, tp
        run("distribute", folder, f"--mesh pp=2,dp=2,ep={ep},tp={tp} -o shards")
        places = itertools.product(range(2), range(2), range(ep), range(tp))
        self.held = {place: local_tensors("shards", rank) for rank, place in enumerate(places)}
        self.whole = load_file(f"{folder}/model.safetensors")

    def gathered(self, name, eps, t):
        for stage in range(2):
            parts = [self.held[stage, d, e, t].get(name) for d in range(2) for e in eps]
            if parts := [part for part in parts if part is not None]:
                return torch.cat(parts)
        return None

    def experts(self, name, e, t):
        """Other ranks' experts are zeros, so that they add nothing here."""
        parts = [self.gathered(name, [other], t) for other in range(self.ep)]
        kept = [
            (it if i == e else torch.zeros_like(it)) for i, it in enumerate(parts) if it is not None
        ]
        return torch.cat(kept)

    def state(self, e, t):
        state = {}
        for name in self.whole:
            is_routed = ROUTED.search(name)
            tensor = (
                self.experts(name, e, t) if is_routed else self.gathered(name, range(self.ep), t)
            )
            if (t > 0 and ADDED_ONCE.search(name)) or (e > 0 and SHARED_OUTPUT.search(name)):
                tensor = torch.zeros_like(tensor)
            state[name] = tensor
        return state


def local_model(model_type, settings, tp, state, folder):
    """Also gives the names of the norms that are over all heads, which it cannot load."""
    whole = tiny_config(model_type, **settings).get_text_config()
    shares = {
        key: max(value // tp, 1)
        for key, value in whole.to_dict().items()
        if DIVIDED.fullmatch(key) and isinstance(value, int) and value > 0
    }
    if "kv_lora_rank" not in whole.to_dict():
        usual = whole.hidden_size // whole.num_attention_heads
        shares["head_dim"] = getattr(whole, "head_dim", None) or usual
    tiny_config(model_type, **settings | shares).save_pretrained(folder)
    save_file(state, f"{folder}/model.safetensors", {"format": "pt"})
    model, loading = auto_class(model_type).from_pretrained(
        folder, ignore_mismatched_sizes=True, output_loading_info=True, **EAGER
    )
    assert not loading["missing_keys"]
    unfit = [
        name for name, *_ in loading["mismatched_keys"] if ".layers." in name and "vis" not in name
    ]
    assert all(name.endswith("norm.weight") for name in unfit), unfit
    return model, [name.removesuffix(".weight") for name in unfit]


def first(output):
    return output[0] if isinstance(output, tuple) else output


def block_calls(model):
    """The arguments and the output of each block, as the whole model computes."""
    calls = {}
    for name, module in model.named_modules():
        if BLOCK.fullmatch(name) and "vis" not in name:
            module.register_forward_hook(
                lambda _, args, kwargs, out, name=name: calls.update({name: (args, kwargs, out)}),
                with_kwargs=True,
            )
    model.set_attn_implementation("eager")
    model(input_ids=torch.randint(3, 101, (2, 9)), use_cache=False)
    return calls


class GatheringNorm(torch.nn.Module):
    """A norm over all ranks' heads. A first pass only leaves each rank's input in `inputs`."""

    def __init__(self, norm, inputs, index):
        super().__init__()
        self.norm, self.inputs, self.index = norm, inputs, index

    def forward(self, x):
        self.inputs[self.index] = x
        if any(other is None for other in self.inputs):
            return x
        return self.norm(torch.cat(self.inputs, -1)).chunk(len(self.inputs), -1)[self.index]


@torch.no_grad()
def assert_ranks_compute(model_type, model, settings, tp):
    ep = 2 if any(ROUTED.search(name) for name in model.state_dict()) else 1
    job = Job("model", ep, tp)
    ranks, inputs = {}, {}
    for e, t in itertools.product(range(ep), range(tp)):
        ranks[e, t], norms = local_model(model_type, settings, tp, job.state(e, t), f"rank-{e}-{t}")
        for name in norms:
            shared = inputs.setdefault((name, e), [None] * tp)
            ranks[e, t].set_submodule(name, GatheringNorm(model.get_submodule(name), shared, t))
    calls = block_calls(model)
    assert len(calls) == 8
    for name, (args, kwargs, expected) in calls.items():
        is_sparse = hasattr(model.get_submodule(name), "experts")
        blocks = [it.get_submodule(name) for (e, _), it in ranks.items() if is_sparse or e == 0]
        for _ in range(2):
            total = sum(first(block(*args, **kwargs)) for block in blocks)
        torch.testing.assert_close(
            total, first(expected), rtol=1e-4, atol=1e-5, msg=f"{name}: {{}}".format
        )


KINDS = {
    "repeated KV heads, with biases": ("llama", 4, {"attention_bias": True, "mlp_bias": True}),
    "fused QKV and a fused MLP": ("phi3", 4, {}),
    "an MLP without a gate": ("starcoder2", 2, {}),
    "norms of each head": ("cohere", 4, {"use_qk_norm": True}),
    "norms over all heads": ("olmo2", 2, {}),
    "a gate for each head": ("laguna", 2, {}),
    "values of another size than keys": ("mimo_v2_flash", 2, {}),
    "single experts under other names": ("mixtral", 2, {}),
    "shared experts": ("glm4_moe", 4, {"use_qk_norm": True}),
    "latent attention": ("deepseek_v3", 4, {}),
    "latent attention with plain queries": ("deepseek_v2", 2, {"q_lora_rank": None}),
    "an indexer": ("deepseek_v32", 2, {"index_topk": 4}),
    "gated latent attention": ("axk2", 2, {}),
    "stacked experts": ("qwen3_vl_moe", 2, {}),
    "transposed experts": ("llama4", 2, {}),
    "interleaved experts, and sinks": ("gpt_oss", 4, {}),
    "Gated DeltaNet, fused by head": ("qwen3_next", 4, {}),
    "Gated DeltaNet, fused by section": ("qwen3_5_moe", 2, {}),
    "Gated DeltaNet, not fused": ("olmo_hybrid", 2, {"linear_value_head_dim": 3}),
    "Kimi Delta Attention": ("kimi_linear", 2, {}),
    "lightning attention": ("minimax", 2, {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_local_tensors_compute_the_whole_block(kind):
    model_type, tp, settings = KINDS[kind]
    model = tiny_model(model_type, **settings)
    model.save_pretrained("model")
    assert_ranks_compute(model_type, model, settings, tp)


@torch.no_grad()
def test_local_tensors_compute_a_towers_blocks():
    model = tiny_model("llama4")
    model.save_pretrained("model")
    job = Job("model", 1, 2)
    states = [job.state(0, t) for t in range(2)]
    attention = "vision_model.model.layers.0.self_attn"
    adapter = "vision_model.vision_adapter.mlp"

    def linear(state, module, x):
        return torch.nn.functional.linear(x, state[f"{module}.weight"], state.get(f"{module}.bias"))

    def attend(state, x):
        q, k, v = (
            linear(state, f"{attention}.{it}_proj", x).unflatten(-1, (-1, 6)) for it in "qkv"
        )
        heads = torch.nn.functional.scaled_dot_product_attention(
            *(it.transpose(1, 2) for it in (q, k, v))
        )
        return linear(state, f"{attention}.o_proj", heads.transpose(1, 2).flatten(2))

    x = torch.randn(2, 5, 24)
    unturned = torch.ones(5, 1, 3, dtype=torch.complex64)
    expected = model.get_submodule(attention)(x, freqs_ci=unturned)[0]
    torch.testing.assert_close(sum(attend(state, x) for state in states), expected)

    gelu, x = torch.nn.functional.gelu, torch.randn(5, 36)
    parts = (linear(it, f"{adapter}.fc2", gelu(linear(it, f"{adapter}.fc1", x))) for it in states)
    torch.testing.assert_close(gelu(sum(parts)), model.get_submodule(adapter)(x))
