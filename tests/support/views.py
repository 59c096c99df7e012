"""Views, each stated twice: as links for the library, and as what NumPy makes of the values.

An operation takes named tensors and gives, by name, a `Made`. A tensor's `cells` have one more axis
than it has, which no operation touches.
"""

import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support.command import BUILD
from support.tensors import Tensor

PROBE = BUILD / "bin" / "view_probe"


class Made(NamedTuple):
    tensor: Tensor
    links: list


def region(shape, dim=None, start=0, size=None):
    """All of `shape`, or `size` indices of one dimension."""
    offsets, sizes = [0] * len(shape), list(shape)
    if dim is not None:
        offsets[dim], sizes[dim] = start, size
    return {"shape": list(shape), "offset": offsets, "size": sizes}


def link(source, to, origin, order=None):
    order = range(len(to["shape"])) if order is None else order
    return {"source": source, "to": to, "from": origin, "order": list(order)}


def with_dim(shape, dim, *lengths):
    return [*shape[:dim], *lengths, *shape[dim + 1 :]]


def permute(name, tensor, order):
    made = Tensor(tensor.dtype, tensor.cells.transpose(*order, len(order)))
    return Made(made, [link(name, region(made.shape), region(tensor.shape), order)])


def keep(name, tensor):
    return permute(name, tensor, range(len(tensor.shape)))


def reshape(name, tensor, shape):
    made = Tensor(tensor.dtype, tensor.cells.reshape(*shape, tensor.cells.shape[-1]))
    return Made(made, [link(name, region(shape), region(shape))])


def narrow(name, tensor, dim, start, stop):
    made = Tensor(tensor.dtype, tensor.cells.take(range(start, stop), dim))
    return Made(
        made, [link(name, region(made.shape), region(tensor.shape, dim, start, stop - start))]
    )


def every(name, tensor, dim, start, step):
    """tensor[start::step] along `dim`, whose length is a multiple of the step."""
    length = tensor.shape[dim]
    made = Tensor(tensor.dtype, tensor.cells.take(range(start, length, step), dim))
    to = region(with_dim(tensor.shape, dim, length // step, 1))
    origin = region(with_dim(tensor.shape, dim, length // step, step), dim + 1, start, 1)
    return Made(made, [link(name, to, origin)])


def pick(name, tensor, dim, index):
    made = Tensor(tensor.dtype, tensor.cells.take(index, dim))
    to = region(with_dim(tensor.shape, dim, 1))
    return Made(made, [link(name, to, region(tensor.shape, dim, index, 1))])


def interleave(name, tensor, heads):
    """RoPE's row order: in each head the even rows, then the odd ones."""
    size, columns = tensor.shape[0] // heads, math.prod(tensor.shape[1:])
    rows = [h * size + r for h in range(heads) for r in [*range(0, size, 2), *range(1, size, 2)]]
    to, origin = region([heads, 2, size // 2, columns]), region([heads, size // 2, 2, columns])
    return Made(Tensor(tensor.dtype, tensor.cells[rows]), [link(name, to, origin, [0, 2, 1, 3])])


def join(parts, dim):
    """`parts` is a list of (name, tensor), as it is for `stack`."""
    made = Tensor(parts[0][1].dtype, np.concatenate([part.cells for _, part in parts], dim))
    links, start = [], 0
    for name, part in parts:
        to = region(made.shape, dim, start, part.shape[dim])
        links.append(link(name, to, region(part.shape)))
        start += part.shape[dim]
    return Made(made, links)


def stack(parts, dim):
    made = Tensor(parts[0][1].dtype, np.stack([part.cells for _, part in parts], dim))
    origin = region(with_dim(made.shape, dim, 1))
    return Made(
        made,
        [link(name, region(made.shape, dim, i, 1), origin) for i, (name, _) in enumerate(parts)],
    )


def write(views, drops, path=Path("views.json")):
    """Saves a list of views, each a dict of `Made`, for the probe. With `drops`, they say that what
    they leave out is not needed."""

    def describe(view):
        return {name: {"shape": it.tensor.shape, "links": it.links} for name, it in view.items()}

    described = [{"tensors": describe(view), "drops": drops} for view in views]
    path.write_text(json.dumps({"views": described}))
    return path


def values(view):
    return {name: made.tensor for name, made in view.items()}
