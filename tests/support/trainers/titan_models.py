"""torchtitan's own models, optimizers and checkpoint manager, for a transformers config. Whichever
release comes first on the path is used. Importing this replaces what only GPUs, data loaders and
loggers need."""

import dataclasses
import functools
import importlib
import importlib.metadata
import sys
from unittest import mock

import torch
import torch.distributed.pipelining

IS_OLD = importlib.metadata.version("torchtitan").startswith("0.2.")
PACKAGES = {"llama": "llama3", "qwen3_moe": "qwen3", "llama4_text": "llama4"}

for unused in [
    *["torchtitan.models.moe.kernels", "torch.utils.tensorboard", "datasets"],
    *["datasets.distributed", "torch_remat"],
]:
    sys.modules[unused] = mock.MagicMock()
for newer in ["analyze_pipeline_activation_liveness", "PipelineStageInfo"]:
    vars(torch.distributed.pipelining).setdefault(newer, None)
_histc = torch.histc  # The routers count integers with it, which only a GPU does.
torch.histc = lambda values, **bins: _histc(values.float(), **bins).to(values.dtype)


def _module(config, name):
    package = PACKAGES.get(config.model_type, config.model_type)
    return importlib.import_module(f"torchtitan.models.{package}.{name}")


def _class_in(module, suffix):
    """The one that the module itself defines."""
    (found,) = [
        value
        for name, value in vars(module).items()
        if name.endswith(suffix) and getattr(value, "__module__", None) == module.__name__
    ]
    return found


def _experts(config):
    return getattr(config, "n_routed_experts", None) or config.num_local_experts


def _latent_sizes(config):
    keys = ["kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
    return {key: getattr(config, key) for key in keys} | {"q_lora_rank": config.q_lora_rank or 0}


# ---- 0.2 ----


def _old_settings(config):
    from torchtitan.models.moe import MoEArgs

    def moe(**settings):
        usual = {"num_shared_experts": 0, "score_func": "softmax", "score_before_experts": False}
        return MoEArgs(
            _experts(config),
            top_k=config.num_experts_per_tok,
            use_grouped_mm=False,
            **usual | {"route_norm": True} | settings,
        )

    kind = config.model_type
    if kind == "deepseek_v3":
        return _latent_sizes(config) | {
            "inter_dim": config.intermediate_size,
            "moe_inter_dim": config.moe_intermediate_size,
            "n_dense_layers": config.first_k_dense_replace,
            "moe_args": moe(
                num_shared_experts=config.n_shared_experts,
                score_func="sigmoid",
                route_scale=config.routed_scaling_factor,
            ),
        }
    settings = {"n_kv_heads": config.num_key_value_heads}
    # Llama's width is computed, and then rounded up to a multiple.
    width = {"multiple_of": config.intermediate_size, "ffn_dim_multiplier": 0.05}
    if kind == "llama":
        unscaled = _module(config, "model.args").RoPEScalingArgs(scaling_factor=1)
        return settings | width | {"rope_scaling_args": unscaled}
    if kind == "llama4_text":
        router = {"score_func": "sigmoid", "score_before_experts": True, "route_norm": False}
        return (
            settings
            | width
            | {"moe_args": moe(num_shared_experts=1, **router)}
            | {"interleave_moe_layer_step": config.interleave_moe_layer_step}
        )
    settings["head_dim"] = config.head_dim
    if kind == "gpt_oss":
        return settings | {
            "moe_inter_dim": config.intermediate_size,
            "moe_args": moe(gate_bias=True),
        }
    settings |= {
        "hidden_dim": config.intermediate_size,
        "enable_weight_tying": config.tie_word_embeddings,
    }
    if kind == "qwen3_moe":
        width = config.moe_intermediate_size
        settings |= {"moe_enabled": True, "moe_inter_dim": width, "moe_args": moe()}
    return settings


def _old_model(config):
    args = _class_in(_module(config, "model.args"), "ModelArgs")(
        dim=config.hidden_size,
        n_layers=config.num_hidden_layers,
        n_heads=config.num_attention_heads,
        vocab_size=config.vocab_size,
        norm_eps=config.rms_norm_eps,
        rope_theta=config.rope_parameters["rope_theta"],
        max_seq_len=config.max_position_embeddings,
        **_old_settings(config),
    )
    args.moe_impl = "standard"  # which its Trainer sets
    is_llama = config.model_type.startswith("llama")
    model = _class_in(_module(config, "model.model"), "Transformer" if is_llama else "Model")(args)
    adapter = _class_in(_module(config, "model.state_dict_adapter"), "Adapter")(args, None)
    for module in model.modules():  # Its DeepSeek does not pass this on to every norm.
        if isinstance(module, torch.nn.RMSNorm):
            module.eps = config.rms_norm_eps
    if config.model_type == "gpt_oss":
        model.float()
    return model, adapter


# ---- 0.4 ----


def _new_layers(config, flavors, rope):
    kind = config.model_type
    sizes = {"n_layers": config.num_hidden_layers, "dim": config.hidden_size}
    sizes |= {"attn_backend": "flex", "rope": rope, "enable_sp": False}
    heads = {"n_heads": config.num_attention_heads, "n_kv_heads": config.num_key_value_heads}
    if kind == "llama":
        return flavors._build_llama3_layers(hidden_dim=config.intermediate_size, **sizes, **heads)
    heads["head_dim"] = config.head_dim
    if kind == "qwen3":
        return flavors._build_qwen3_layers(hidden_dim=config.intermediate_size, **sizes, **heads)
    sizes |= {"num_experts": _experts(config), "enable_ep": False}
    top_k = config.num_experts_per_tok
    if kind == "gpt_oss":
        attention = functools.partial(flavors._make_gptoss_attn_config, **heads)
        with mock.patch.object(flavors, "_make_gptoss_attn_config", attention):
            return flavors._build_gptoss_layers(
                hidden_dim=config.intermediate_size, top_k=top_k, load_balance_coeff=None, **sizes
            )
    sizes["moe_hidden_dim"] = config.moe_intermediate_size
    if kind == "qwen3_moe":
        return flavors._build_qwen3_moe_layers(top_k=top_k, **sizes, **heads)
    return flavors._build_dsv3_layers(
        n_dense_layers=config.first_k_dense_replace,
        n_heads=config.num_attention_heads,
        mscale=1.0,
        dense_hidden_dim=config.intermediate_size,
        num_shared_experts=config.n_shared_experts,
        router_top_k=top_k,
        router_score_func=flavors.Sigmoid.Config(),
        **sizes,
        **_latent_sizes(config),
    )


def _new_model(config):
    """Its debugging model, with other sizes."""
    flavors, replace = _module(config, "flavors"), dataclasses.replace
    length, dim, vocab = config.max_position_embeddings, config.hidden_size, config.vocab_size
    debug = flavors._debugmodel("flex", seq_len=length, parallelism=flavors.ParallelismConfig())
    rope = replace(debug.layers[0].attention.rope, dim=config.head_dim)
    own = replace(
        debug,
        dim=dim,
        vocab_size=vocab,
        enable_weight_tying=config.tie_word_embeddings,
        tok_embeddings=replace(debug.tok_embeddings, num_embeddings=vocab, embedding_dim=dim),
        norm=replace(debug.norm, normalized_shape=dim),
        lm_head=replace(debug.lm_head, in_features=dim, out_features=vocab),
        layers=_new_layers(config, flavors, rope),
    )
    return own.build(), _class_in(_module(config, "state_dict_adapter"), "Adapter")(own, None)


# ---- Either ----


def build_model(config):
    """The model, without values, and its state-dict adapter."""
    return (_old_model if IS_OLD else _new_model)(config)


def build_optimizers(model, recipe):
    """AdamW, which here decays every parameter, and a constant schedule."""
    settings = {key: getattr(recipe, key) for key in ["lr", "betas", "eps", "weight_decay"]}
    schedule = {"warmup_steps": 0, "decay_ratio": 0}
    if IS_OLD:
        from torchtitan.components.lr_scheduler import build_lr_schedulers
        from torchtitan.components.optimizer import OptimizersContainer
        from torchtitan.config import LRScheduler

        settings |= {"fused": True, "foreach": False}
        optimizers = OptimizersContainer([model], torch.optim.AdamW, settings)
        return optimizers, build_lr_schedulers(optimizers, LRScheduler(**schedule), recipe.steps)
    from torchtitan.components.optim.lr_scheduler import LRSchedulersContainer
    from torchtitan.components.optim.optimizer import AdamW, OptimizersContainer

    adam = AdamW.Config(pattern=".", **settings)
    optimizers = OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[model])
    schedulers = LRSchedulersContainer.Config(**schedule)
    return optimizers, schedulers.build(optimizers=optimizers, training_steps=recipe.steps)


def build_manager(model, optimizers, schedulers, states, folder, **settings):
    """`states` has the trainer's and its data loader's, under torchtitan's keys for them."""
    settings |= {"folder": str(folder), "interval": 1, "keep_latest_k": 0}
    if IS_OLD:
        from torchtitan.components.checkpoint import CheckpointManager
        from torchtitan.config import Checkpoint

        config = Checkpoint(enable=True, **settings)
        loader = states["dataloader"]
        return CheckpointManager(loader, [model], optimizers, schedulers, states, config, None)
    from torchtitan.components.checkpointer.dcp import CheckpointManager

    return CheckpointManager.Config(**settings).build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedulers,
        ema=None,
        extra_states=states,
        sd_adapter=None,
    )
