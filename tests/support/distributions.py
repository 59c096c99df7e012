"""Compares a model's tensors with those of the same model built in the ordinary way."""

import math

import torch


def tensors(model):
    """Parameters, buffers and plain tensor attributes, whole, under all their names."""
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        path = path.replace("._checkpoint_wrapped_module", "")
        for name, it in (vars(module) | module._parameters | module._buffers).items():
            if isinstance(it, torch.Tensor):
                whole = it.full_tensor() if hasattr(it, "full_tensor") else it
                found[f"{path}.{name}".lstrip(".")] = whole.detach()
    return found


def _is_same_distribution(ours, theirs):
    """Kolmogorov and Smirnov's test, at a level of about 1e-7, and the spread within 7 sigma."""
    ours, theirs = ours.double().sort().values, theirs.double().sort().values
    count, both = len(ours), torch.cat([ours, theirs])
    below = [torch.searchsorted(it, both, right=True) for it in (ours, theirs)]
    if (below[0] - below[1]).abs().max() > 2.9 * math.sqrt(2 * count):
        return False
    spread = ours.square().mean().sqrt() / theirs.square().mean().sqrt()
    return count < 16 or abs(spread.log()) < 7 / math.sqrt(count)


def disagreements(ours, build):
    """The names of the tensors that `build` gives other constants or another distribution."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        first, second = tensors(build()), tensors(build())
    assert ours.keys() == first.keys()

    def agrees(name):
        mine, theirs, is_constant = ours[name], first[name], first[name] == second[name]
        if mine.is_meta or (mine.shape, mine.dtype) != (theirs.shape, theirs.dtype):
            return False
        if is_constant.all():
            return torch.equal(mine, theirs)
        # Two draws agree here and there by chance, but not in a whole row, as of padding.
        rows = is_constant.all(-1) if mine.dim() > 1 and mine.shape[-1] > 3 else slice(0)
        is_random = ~is_constant
        return torch.equal(mine[rows], theirs[rows]) and _is_same_distribution(
            mine[is_random], theirs[is_random]
        )

    return [name for name in ours if not agrees(name)]
