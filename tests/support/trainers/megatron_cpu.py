"""Makes Megatron-Core take the CPU for its GPU. Import this before it."""

import contextlib
import functools
import logging
import sys
import warnings
from unittest.mock import MagicMock

import torch
import torch._dynamo
import torch._inductor
import torch.distributed.checkpoint.filesystem as filesystem

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)

NEED_TRITON = [
    "transformer.moe.ops.paged_stash",
    "transformer.moe.ops.virtual_expert_triton",
    "inference.sampling.request_seed_noise",
    "ssm.gated_delta_net",
    "ssm.ops.common.causal_conv1d_varlen",
]
sys.modules.update({f"megatron.core.{name}": MagicMock() for name in NEED_TRITON})
torch.compile = lambda function=None, **options: function or (lambda inner: inner)
torch.cuda.current_device = lambda: "cpu"
for name in ["synchronize", "Stream", "current_stream", "stream", "Event", "empty_cache"]:
    setattr(torch.cuda, name, MagicMock())
torch.multiprocessing.get_context = functools.partial(
    lambda get_context, method=None: get_context("fork"), torch.multiprocessing.get_context
)
all_to_all = torch.distributed.all_to_all_single
torch.distributed.all_to_all_single = lambda *args, **options: all_to_all(
    *args, **{key: v.tolist() if torch.is_tensor(v) else v for key, v in options.items()}
)


class OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if function is torch.Tensor.type and len(args) == 1:
            return function(*args).replace("torch.", "torch.cuda.")
        if "cuda" in str(kwargs.get("device")):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)


import megatron.core  # noqa: E402
from megatron.core import tensor_parallel  # noqa: E402
from megatron.core.models.common.embeddings import RotaryEmbedding  # noqa: E402
from megatron.core.transformer import multi_latent_attention, multi_token_prediction  # noqa: E402

IS_OLD = megatron.core.__version__.startswith("0.12")
tensor_parallel.get_cuda_rng_tracker().fork = lambda *args: contextlib.nullcontext()
RotaryEmbedding._get_cached_emb = lambda self, length, at, *rest: (self.get_emb(length, at), 1)
multi_latent_attention.QuantizedTensor = type("QuantizedTensor", (), {})
multi_token_prediction.is_inference_column_parallel_linear = lambda module: False
if IS_OLD:  # PyTorch's function has gained an argument since
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    filesystem_async._write_item = functools.partial(
        filesystem._write_item, serialization_format=filesystem.SerializationFormat.TORCH_SAVE
    )
