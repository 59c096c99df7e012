"""Tiny random transformers models of every family, and how each should split over tp."""

from copy import deepcopy
from dataclasses import dataclass

import torch
import transformers

from support.shards import chunk

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

HEADS = 12

# A module's name -> the dimension of its weight that tp splits, and the sections along it.
# "even" splits anywhere, "heads" between attention heads, and "kv" between KV heads.
ROWS, COLUMNS = (0, ["even"]), (1, ["even"])
HEAD_ROWS, HEAD_COLUMNS, KV_ROWS = (0, ["heads"]), (1, ["heads"]), (0, ["kv"])

_GPT2 = {
    "wte": ROWS,
    "lm_head": ROWS,
    "attn.c_attn": (1, ["heads", "heads", "heads"]),
    "attn.c_proj": HEAD_ROWS,
    "mlp.c_fc": COLUMNS,
    "mlp.c_proj": ROWS,
}
_OPT = {
    **dict.fromkeys(["embed_tokens", "lm_head", "fc1"], ROWS),
    **dict.fromkeys(["q_proj", "k_proj", "v_proj"], HEAD_ROWS),
    "out_proj": HEAD_COLUMNS,
    "fc2": COLUMNS,
}
_LLAMA = {
    **dict.fromkeys(["embed_tokens", "lm_head", "gate_proj", "up_proj"], ROWS),
    "q_proj": HEAD_ROWS,
    "k_proj": KV_ROWS,
    "v_proj": KV_ROWS,
    "o_proj": HEAD_COLUMNS,
    "down_proj": COLUMNS,
}
_PHI3 = {
    **dict.fromkeys(["embed_tokens", "lm_head"], ROWS),
    "qkv_proj": (0, ["heads", "kv", "kv"]),
    "o_proj": HEAD_COLUMNS,
    "gate_up_proj": (0, ["even", "even"]),
    "down_proj": COLUMNS,
}
_INTERLEAVED = {
    **dict.fromkeys(["embed_in", "embed_out", "word_embeddings", "lm_head"], ROWS),
    "query_key_value": HEAD_ROWS,
    "dense": HEAD_COLUMNS,
    "dense_h_to_4h": ROWS,
    "dense_4h_to_h": COLUMNS,
}
_SPLITS = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], _LLAMA),
    **dict.fromkeys(["gpt_neox", "bloom"], _INTERLEAVED),
    "gpt2": _GPT2,
    "opt": _OPT,
    "phi3": _PHI3,
}
_SIZES = {"vocab_size": 101, "hidden_size": 48, "num_hidden_layers": 2}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@dataclass
class Variant:
    model_type: str
    settings: dict

    @property
    def kv_heads(self):
        return self.settings.get("num_key_value_heads", HEADS)

    def build(self):
        config = transformers.AutoConfig.for_model(
            self.model_type, num_attention_heads=HEADS, **deepcopy(_SIZES | _TOKENS | self.settings)
        )
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():  # Constant biases and norms would hide a wrong slice.
            torch.nn.init.normal_(parameter, std=0.2)
        return model.eval()

    def allows(self, tp):
        return HEADS % tp == 0 and (self.kv_heads % tp == 0 or tp % self.kv_heads == 0)

    def select(self, name, shape, mesh, rank):
        """The selection (see `shards`) of the named tensor: first tp, then dp."""
        dp_index, tp_index = mesh.coordinates(rank)
        selection = [torch.arange(length) for length in shape]
        if split := self._split_of(name):
            dim, kinds = split
            units = [{"even": 1, "heads": HEADS, "kv": self.kv_heads}[kind] for kind in kinds]
            sections = selection[dim].split([shape[dim] * n // sum(units) for n in units])
            pairs = zip(sections, kinds, strict=True)
            selection[dim] = torch.cat([self._share(*pair, mesh.tp, tp_index) for pair in pairs])
        selection[0] = chunk(selection[0], mesh.dp, dp_index)
        return selection

    def _split_of(self, name):
        module, _, leaf = name.rpartition(".")
        output_dim = 1 if self.model_type == "gpt2" else 0
        for suffix, (dim, kinds) in _SPLITS[self.model_type].items():
            if f".{module}".endswith(f".{suffix}"):
                if leaf == "weight":
                    return dim, kinds
                return (0, kinds) if dim == output_dim else None
        return None

    def _share(self, section, kind, tp, tp_index):
        if kind == "even":
            return chunk(section, tp, tp_index)
        query_heads = chunk(torch.arange(HEADS), tp, tp_index)
        if kind == "heads":
            return section.view(HEADS, -1)[query_heads].flatten()
        used = (query_heads // (HEADS // self.kv_heads)).unique()
        return section.view(self.kv_heads, -1)[used].flatten()


def _gated(model_type, kv_heads, **settings):
    return Variant(model_type, dict(intermediate_size=50, num_key_value_heads=kv_heads, **settings))


def _opt(**settings):
    return Variant("opt", dict(ffn_dim=50, max_position_embeddings=21, **settings))


VARIANTS = {
    "gpt2": Variant("gpt2", {"n_positions": 21}),
    "gpt2-untied": Variant("gpt2", {"n_inner": 50, "tie_word_embeddings": False}),
    "opt": _opt(),
    "opt-350m": _opt(word_embed_proj_dim=20, do_layer_norm_before=False),
    "opt-bare": _opt(enable_bias=False, layer_norm_elementwise_affine=False),
    "llama": _gated("llama", 2),
    "llama-biases": _gated("llama", 3, attention_bias=True, mlp_bias=True, head_dim=6),
    "llama-tied": _gated("llama", 12, tie_word_embeddings=True),
    "mistral": _gated("mistral", 1),
    "qwen2": _gated("qwen2", 2, tie_word_embeddings=True),
    "qwen3": _gated("qwen3", 6, head_dim=10),
    "qwen3-biases": _gated("qwen3", 2, head_dim=6, attention_bias=True),
    "phi3": _gated("phi3", 2),
    "phi3-mha": _gated("phi3", 12),
    "neox": Variant("gpt_neox", {"intermediate_size": 50}),
    "neox-bare": Variant("gpt_neox", {"intermediate_size": 50, "attention_bias": False}),
    "bloom": Variant("bloom", {}),
}

FULL, SLIDING = "full_attention", "sliding_attention"
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 50.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.5, 2.5],
    "long_factor": [2.0, 3.0, 7.0],
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def _windowed(model_type, kv_heads, **settings):
    layers = {"sliding_window": 5, "layer_types": [SLIDING, FULL]}
    return _gated(model_type, kv_heads, **layers | settings)


def _two_ropes(full):
    sliding = {"rope_type": "default", "rope_theta": 20.0}
    return {"rope_parameters": {FULL: {"rope_theta": 300.0, **full}, SLIDING: sliding}}


# For training: whatever is particular to a family has a value that shows in 16 tokens.
DENSE = {
    "gemma2": _windowed(
        "gemma2",
        2,
        head_dim=6,
        attention_bias=True,
        query_pre_attn_scalar=20,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=3.0,
    ),
    "gemma3": _windowed(
        "gemma3_text",
        1,
        head_dim=8,
        query_pre_attn_scalar=20,
        **_two_ropes({"rope_type": "linear", "factor": 3.0}),
    ),
    "phi3-longrope": _gated(
        "phi3",
        2,
        hidden_size=96,
        sliding_window=7,
        original_max_position_embeddings=32,
        max_position_embeddings=256,
        rope_parameters=_LONGROPE,
        resid_pdrop=0.1,
    ),
    "neox-partial": Variant(
        "gpt_neox",
        {"intermediate_size": 50, "hidden_size": 72, "rotary_pct": 0.7, "hidden_dropout": 0.1},
    ),
    "olmo2": _gated("olmo2", 2, attention_bias=True),
    "olmo3": _windowed("olmo3", 4, max_position_embeddings=256, **_two_ropes(_YARN)),
    "granite": _gated(
        "granite",
        2,
        mlp_bias=True,
        tie_word_embeddings=True,
        embedding_multiplier=3.0,
        residual_multiplier=0.4,
        attention_multiplier=0.3,
        logits_scaling=2.5,
    ),
    "smollm3": _gated(
        "smollm3", 2, no_rope_layers=[1, 0], use_sliding_window=True, sliding_window=5
    ),
}


def logits(folder):
    """What transformers computes from a folder, all of whose weights it has to find."""
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not loading["missing_keys"]
    with torch.no_grad():
        return model(torch.tensor([[1, 5, 100, 42, 7]])).logits
