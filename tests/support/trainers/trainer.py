"""Trains with transformers' Trainer, in this process."""

import torch
import transformers

from support import reference


class _InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def compute_loss(self, model, inputs, **_):
        loss = reference.mean_loss(model, inputs["samples"].tolist())
        self.losses.append(loss.item())
        return loss


def train(model, samples, recipe, folder, save_every, resume=None):
    """Leaves `folder`/checkpoint-N, and returns each step's loss."""
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=recipe.steps,
        per_device_train_batch_size=recipe.global_batch,
        learning_rate=recipe.lr,
        lr_scheduler_type=recipe.schedule,
        weight_decay=recipe.weight_decay,
        max_grad_norm=recipe.clip,
        save_steps=save_every,
        use_cpu=True,
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    data = [{"samples": torch.tensor(sample)} for sample in samples]
    trainer = _InOrder(model, arguments, train_dataset=data)
    trainer.losses = []
    trainer.train(resume_from_checkpoint=resume)
    return trainer.losses


def decay_groups(model):
    """The groups that Trainer gives its optimizer."""
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    named = [(name in decayed, p) for name, p in model.named_parameters() if p.requires_grad]
    return [{"params": [p for own, p in named if own == decays]} for decays in [True, False]]
