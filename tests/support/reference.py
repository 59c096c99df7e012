"""The trainer that colotrain is held to: transformers' models and schedules, and torch's AdamW."""

from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch
import transformers

from support.data import NO_TARGET
from support.dropout import colotrain_masks

# The models are tiny, and the cores are better left to colotrain's ranks.
torch.set_num_threads(1)


@dataclass(frozen=True)
class Recipe:
    """The options that decide the numbers, under colotrain's names. Samples come in order."""

    steps: int = 20
    global_batch: int = 6
    seq_len: int = 16
    lr: float = 1e-3
    schedule: str = "constant"
    warmup: int = 0
    weight_decay: float = 0.1
    betas: tuple = (0.9, 0.999)
    eps: float = 1e-8
    clip: float = 1
    dropout: float | None = 0  # None leaves the config's rates
    seed: int = 0

    def flags(self):
        values = asdict(self) | {"betas": "{},{}".format(*self.betas)}
        given = [f"--{k.replace('_', '-')} {v}" for k, v in values.items() if v is not None]
        return " ".join([*given, "--no-shuffle"])


class Outcome(NamedTuple):
    steps: list  # as the lines of metrics.jsonl
    initial: dict  # this and the others map a parameter's name to a tensor
    weights: dict
    exp_avg: dict
    exp_avg_sq: dict


def load(folder, dropout=None):
    """The folder's model in fp32, with every dropout rate set to `dropout` unless that is None."""
    config = transformers.AutoConfig.from_pretrained(folder)
    rates = "embd_pdrop attn_pdrop resid_pdrop dropout attention_dropout hidden_dropout"
    for rate in rates.split():
        if dropout is not None and hasattr(config, rate):
            setattr(config, rate, float(dropout))
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not loading["missing_keys"]
    return model


def mean_loss(model, samples):
    """Over the counted tokens of `samples`, which are (inputs, targets)."""
    inputs, targets = map(torch.tensor, zip(*samples, strict=True))
    logits = model(inputs, use_cache=False).logits
    return torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), ignore_index=NO_TARGET
    )


@torch.no_grad()
def evaluate(folder, samples):
    return mean_loss(load(folder).eval(), samples).item()


def _optimizer(parameters, recipe):
    groups = [
        {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": recipe.weight_decay},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=recipe.lr, betas=recipe.betas, eps=recipe.eps)
    name = "constant_with_warmup" if recipe.schedule == "constant" else recipe.schedule
    return optimizer, transformers.get_scheduler(name, optimizer, recipe.warmup, recipe.steps)


def train(folder, samples, recipe, skipped=(), wrap=lambda model: model):
    """Trains what `wrap` makes of the folder's model, as far as that is not frozen. The steps in
    `skipped` use up their data and change nothing."""
    model = wrap(load(folder, recipe.dropout)).train()
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    initial = {name: p.detach().clone() for name, p in named.items()}
    optimizer, schedule = _optimizer(named.values(), recipe)
    steps = []
    for step in range(1, recipe.steps + 1):
        positions = range((step - 1) * recipe.global_batch, step * recipe.global_batch)
        with colotrain_masks(recipe.seed, step):
            loss = mean_loss(model, [samples[i % len(samples)] for i in positions])
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(named.values(), recipe.clip or float("inf"))
        rate = schedule.get_last_lr()[0]
        steps.append({"step": step, "loss": loss.item(), "grad_norm": norm.item(), "lr": rate})
        if step not in skipped:
            optimizer.step()
            schedule.step()
    moments = [
        {name: optimizer.state[p].get(role, torch.zeros_like(p)) for name, p in named.items()}
        for role in ["exp_avg", "exp_avg_sq"]
    ]
    return Outcome(steps, initial, {name: p.detach() for name, p in named.items()}, *moments)
