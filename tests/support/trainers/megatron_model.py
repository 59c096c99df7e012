"""Megatron's model for a Hub folder. Its logits show whether the weights are where they belong."""

import re

import torch
import transformers
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from support import reference


class LatentAttention(torch.nn.Module):
    """The local spec's attention cannot take values of another size than the keys."""

    def __init__(self, softmax_scale, **options):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *rest, **options):
        heads = [x.permute(1, 2, 0, 3) for x in (query, key, value)]
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads, is_causal=True, scale=self.scale).permute(2, 0, 1, 3).flatten(2)


def padded_vocabulary(hub, job):
    return -(-hub.vocab_size // (128 * job.tp)) * 128 * job.tp


def _mixture(hub, names):
    sparse = [
        int(f"model.layers.{i}.mlp.experts.down_proj" in names)
        for i in range(hub.num_hidden_layers)
    ]
    if not any(sparse):
        return {}
    last = f"model.layers.{hub.num_hidden_layers - 1}.mlp."
    experts, _, width = names[last + "experts.down_proj"].shape
    shared = [t for name, t in names.items() if re.match(last + r"shared_experts?\.up_proj", name)]
    has_bias = last + "gate.e_score_correction_bias" in names
    return {
        "num_moe_experts": experts,
        "moe_ffn_hidden_size": width,
        "moe_layer_freq": 1 if all(sparse) else sparse,
        "moe_router_topk": hub.num_experts_per_tok,
        "moe_router_load_balancing_type": "none",
        "moe_router_pre_softmax": not has_bias and not getattr(hub, "norm_topk_prob", True),
        "moe_router_score_function": "sigmoid" if has_bias else "softmax",
        "moe_router_enable_expert_bias": has_bias,
        "moe_router_topk_scaling_factor": getattr(hub, "routed_scaling_factor", None),
        "moe_shared_expert_intermediate_size": len(shared[0]) if shared else None,
        **({"moe_shared_expert_gate": True} if last + "shared_expert_gate.weight" in names else {}),
    }


def _gpt_oss(hub):
    from megatron.core.fusions.fused_bias_geglu import quick_gelu

    return {
        "moe_ffn_hidden_size": hub.intermediate_size,
        "add_bias_linear": True,
        "softmax_type": "learnable",
        "activation_func": quick_gelu,
        "glu_linear_offset": 1.0,
        "activation_func_clamp_value": 7.0,
    }


def make_config(hub, names, job):
    dtype = torch.bfloat16 if job.bf16 else torch.float32
    settings = {
        "num_layers": hub.num_hidden_layers,
        "hidden_size": hub.hidden_size,
        "num_attention_heads": hub.num_attention_heads,
        "ffn_hidden_size": hub.intermediate_size,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "normalization": "RMSNorm",
        "layernorm_epsilon": hub.rms_norm_eps,
        "add_bias_linear": False,
        "add_qkv_bias": "model.layers.0.self_attn.k_proj.bias" in names,
        "qk_layernorm": any(re.search(r"\.(k_|kv_a_layer)norm", name) for name in names),
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "use_cpu_initialization": True,
        "tensor_model_parallel_size": job.tp,
        "pipeline_model_parallel_size": job.pp,
        "expert_model_parallel_size": job.ep,
        **{"bf16": job.bf16, "params_dtype": dtype, "pipeline_dtype": dtype},
        **_mixture(hub, names),
        **(_gpt_oss(hub) if hub.model_type == "gpt_oss" else {}),
        **job.settings,
    }
    if not hasattr(hub, "kv_lora_rank"):
        head = len(names["model.layers.0.self_attn.q_proj.weight"]) // hub.num_attention_heads
        return TransformerConfig(
            num_query_groups=hub.num_key_value_heads, kv_channels=head, **settings
        )
    return MLATransformerConfig(
        q_lora_rank=hub.q_lora_rank,
        kv_lora_rank=hub.kv_lora_rank,
        qk_head_dim=hub.qk_nope_head_dim,
        qk_pos_emb_head_dim=hub.qk_rope_head_dim,
        v_head_dim=hub.v_head_dim,
        rope_type="rope",
        rotary_base=hub.rope_parameters["rope_theta"],
        rotary_scaling_factor=1,
        **settings,
    )


def _name_as_the_engine(layer, config):
    """Transformer Engine fuses some norms into the next projection, but never into experts."""
    names = {}
    if config.multi_latent_attention:
        for kind in ["q", "kv"]:
            names[f"self_attention.{kind}_layernorm."] = (
                f"self_attention.linear_{kind}_up_proj.layer_norm_"
            )
    else:
        names["input_layernorm."] = "self_attention.linear_qkv.layer_norm_"
    if not hasattr(layer.mlp, "router"):
        names["pre_mlp_layernorm."] = "mlp.linear_fc1.layer_norm_"
    layer.submodules_config.sharded_state_dict_keys_map = names


def _hub_layer(key, layer):
    """The Hub's tensors for a key of a layer. `layer` gives one by its name there."""
    *modules, leaf = key.split(".")
    if key.startswith("mlp.experts"):
        return _hub_experts(modules[-1] == "linear_fc1", leaf, layer)
    if leaf == "layer_norm_weight":
        return layer(NORMS[modules[-1]] + ".weight")
    if modules[-1] in NORMS and modules[-1].endswith("norm"):
        choices = NORMS[modules[-1]].split("|")
        return layer(*[f"{name}.weight" for name in choices])
    if modules[-1] == "linear_qkv":
        parts = [layer(f"self_attn.{x}_proj.{leaf}") for x in "qkv"]
        return torch.cat([p.unflatten(0, (layer.groups, -1)) for p in parts], 1).flatten(0, 1)
    if modules[-1] in ("linear_fc1", "linear_fc2"):
        owners = ["mlp"] if len(modules) == 2 else ["mlp.shared_experts", "mlp.shared_expert"]
        parts = ["gate", "up"] if modules[-1] == "linear_fc1" else ["down"]
        return torch.cat([layer(*[f"{o}.{p}_proj.{leaf}" for o in owners]) for p in parts])
    return layer(*OTHERS[key].split("|"))


def _hub_experts(is_first, leaf, layer):
    name = "mlp.experts." + ("gate_up_proj" if is_first else "down_proj")
    stack = layer(name + "_bias" * (leaf == "bias"))
    if not layer.is_gpt_oss:
        return stack
    stack = torch.cat([stack[..., 0::2], stack[..., 1::2]], -1) if is_first else stack
    return stack.transpose(1, -1)


NORMS = {
    **dict.fromkeys(["input_layernorm", "linear_qkv"], "input_layernorm"),
    **dict.fromkeys(["pre_mlp_layernorm", "linear_fc1"], "post_attention_layernorm"),
    **dict.fromkeys(["kv_layernorm", "linear_kv_up_proj"], "self_attn.kv_a_layernorm"),
    "linear_q_up_proj": "self_attn.q_a_layernorm",
    "q_layernorm": "self_attn.q_norm|self_attn.q_a_layernorm",
    "k_layernorm": "self_attn.k_norm",
}
OTHERS = {
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "self_attention.linear_proj.bias": "self_attn.o_proj.bias",
    "self_attention.linear_q_proj.weight": "self_attn.q_proj.weight",
    "self_attention.linear_q_down_proj.weight": "self_attn.q_a_proj.weight",
    "self_attention.linear_q_up_proj.weight": "self_attn.q_b_proj.weight",
    "self_attention.linear_kv_down_proj.weight": "self_attn.kv_a_proj_with_mqa.weight",
    "self_attention.linear_kv_up_proj.weight": "self_attn.kv_b_proj.weight",
    "self_attention.core_attention.softmax_offset": "self_attn.sinks",
    "mlp.router.weight": "mlp.gate.weight|mlp.router.weight",
    "mlp.router.bias": "mlp.router.bias",
    "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
    "mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight",
}


class Layer:
    def __init__(self, hub, names, number):
        self.names, self.prefix = names, f"model.layers.{number}."
        self.groups, self.is_gpt_oss = hub.num_key_value_heads, hub.model_type == "gpt_oss"

    def __call__(self, *choices):
        return next(self.names[self.prefix + n] for n in choices if self.prefix + n in self.names)


def _whole(key, hub, names, job):
    """A tensor as it is on a single rank, or None for one that the Hub's model lacks."""
    if key.startswith("mtp."):
        return None
    if key == "decoder.final_layernorm.weight":
        return names["model.norm.weight"]
    if not key.startswith("decoder."):
        words = names["lm_head.weight" if "output" in key else "model.embed_tokens.weight"]
        return torch.nn.functional.pad(words, (0, 0, 0, padded_vocabulary(hub, job) - len(words)))
    number, rest = re.fullmatch(r"decoder\.layers\.(\d+\.)?(.*)", key).groups()
    if number:
        return _hub_layer(rest, Layer(hub, names, number[:-1]))
    layers = range(hub.num_hidden_layers)
    return torch.stack([_hub_layer(rest, Layer(hub, names, i)) for i in layers])


@torch.no_grad()
def _fill(model, hub, names, job):
    for entry in model.sharded_state_dict().values():
        for shard in entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]:
            whole = _whole(shard.key, hub, names, job) if isinstance(shard, ShardedTensor) else None
            if whole is not None:
                assert whole.shape == shard.global_shape, shard.key
                sizes = (1,) * shard.prepend_axis_num + shard.local_shape
                box = [slice(at, at + n) for at, n in zip(shard.global_offset, sizes, strict=True)]
                shard.data.copy_(whole[tuple(box)].reshape(shard.local_shape))


def build(job):
    """The model of this rank, and the Hub's config."""
    transformers.logging.disable_progress_bar()
    original = reference.load(job.model)
    hub, names = original.config, original.state_dict()
    config = make_config(hub, names, job)
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, normalization="RMSNorm")
    for layer in block.layer_specs if config.multi_latent_attention else []:
        attention = layer.submodules.self_attention.submodules
        attention.core_attention = LatentAttention
    predictions = {}
    if getattr(config, "mtp_num_layers", None):
        predictions["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(config, block, False)
    torch.manual_seed(0)
    model = GPTModel(
        config,
        block,
        vocab_size=padded_vocabulary(hub, job),
        max_sequence_length=hub.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        position_embedding_type="rope",
        rotary_base=hub.rope_parameters["rope_theta"],
        rotary_percent=hub.rope_parameters.get("partial_rotary_factor", 1),
        share_embeddings_and_output_weights=hub.tie_word_embeddings,
        parallel_output=False,
        **predictions,
    )
    for module in model.modules():
        if job.engine_names and hasattr(module, "pre_mlp_layernorm"):
            _name_as_the_engine(module, config)
    if job.bf16:
        model.bfloat16()
    if job.resume:
        for tensor in model.state_dict().values():
            if torch.is_tensor(tensor):
                tensor.fill_(torch.nan)
    else:
        _fill(model, hub, names, job)
    return model, hub
