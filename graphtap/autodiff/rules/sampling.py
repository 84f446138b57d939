"""Operators that read an image at coordinates which another tensor gives."""

from __future__ import annotations

from graphtap.autodiff.helpers.channels import by_channel, channel_sum
from graphtap.autodiff.helpers.interpolation import (
    Sampler,
    Taps,
    cubic_taps,
    linear_taps,
    nearest_taps,
)
from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.sizes import Size, product, scalar
from graphtap.autodiff.helpers.windows import (
    WindowAxis,
    axis_count,
    kernel_of,
    lattice,
    stated_axes,
)
from graphtap.autodiff.registry import Op, rule
from graphtap.graph.builder import END, Tensor

_KERNELS = {"nearest": nearest_taps, "linear": linear_taps, "cubic": cubic_taps}


def _grid_taps(op: Op, position: Tensor, size: Size) -> tuple[Taps, Tensor]:
    """The taps at positions from -1 to 1, and how many pixels one unit of those is."""
    aligned, length = op.attr("align_corners", 0), scalar(op.b, size, position.dtype)
    # In the runtime's order of operations, so that a point on a boundary falls on the same side.
    at = (position + 1) / 2 * (length - 1) if aligned else ((position + 1) * length - 1) / 2
    taps = _KERNELS[op.attr("mode", "linear")](at)
    match op.attr("padding_mode", "zeros"):
        case "border":
            taps = taps.clamped(size)
        case "reflection":
            taps = taps.reflected(size, at_centres=bool(aligned))
        case _:
            taps = taps.inside(size)
    return taps, (length - aligned) / 2


def _through_grid(op: Op, grad: Tensor, count: int) -> list[Tensor]:
    x, grad = by_channel(wide(op.input)), by_channel(wide(grad))
    grid = wide(op[1]).reshape([grad.size(0), grad.size(2), count])
    sizes = [op.input.size(axis + 2) for axis in range(count)]
    # A grid lists its coordinates from the last axis to the first.
    axes = [_grid_taps(op, grid.op("Gather", -1 - i, axis=2), n) for i, n in enumerate(sizes)]
    sampler = Sampler(x, sizes, [taps for taps, _ in axes])
    found = [sampler.to_image(grad.cast(x.dtype)).reshape_like(op.input)] if op.needs(0) else []
    if op.needs(1):
        moves = zip(sampler.to_coordinates(grad), axes, strict=True)
        columns = [(move * unit).unsqueeze(2) for move, (_, unit) in moves]
        found.append(op.b.concat(columns[::-1], 2).reshape_like(op[1]))
    return found


@rule("GridSample")
def grid_sample(op: Op, grad: Tensor) -> list[Tensor | None]:
    rank = op.input.rank or op[1].rank
    if rank is not None:
        found = _through_grid(op, grad, rank - 2)
    else:
        found = op.b.branch(
            op.input.shape.op("Size").equal(4),
            lambda: _through_grid(op, grad, 2),
            lambda: _through_grid(op, grad, 3),
        )
    return [found[0] if op.needs(0) else None, found[-1] if op.needs(1) else None]


@rule("AffineGrid")
def affine_grid(op: Op, grad: Tensor) -> Tensor:
    """The grid is theta times the points of the identity's grid, each with a 1 appended."""
    theta, size = wide(op.input), op[1]
    identity = theta.op("Gather", 0).op("EyeLike").unsqueeze(0)
    points = identity.op("AffineGrid", [1, size.slice(1, END)], **op.node.attributes)
    points = points.reshape([-1, theta.size(1)]).op("Pad", [0, 0, 0, 1], 1.0)
    moves = wide(grad).reshape([theta.size(0), points.size(0), theta.size(1)])
    return moves.transpose([0, 2, 1]) @ points


def _deformed_sampler(image: Tensor, offsets: Tensor, axes: list[WindowAxis]) -> Sampler:
    """A DeformConv's sampler. `offsets` is offset groups × kernel elements × axes × windows."""
    b, taps = image.b, []
    for i, axis in enumerate(axes):
        along = [int(a is axis) for a in axes]
        starts = lattice(b, [a.count for a in axes], [n * axis.stride for n in along])
        steps = lattice(b, [a.kernel for a in axes], [n * axis.dilation for n in along])
        rest = (steps.unsqueeze(1) + starts - axis.before).cast(image.dtype)
        at = (rest + offsets.op("Gather", i, axis=2)).op("Flatten")
        taps.append(linear_taps(at).inside(axis.size))
    return Sampler(image, [a.size for a in axes], taps)


@rule("DeformConv")
def deform_conv(op: Op, grad: Tensor) -> list[Tensor | None]:
    """A product of the kernel with patches that are read at shifted places, then masked."""
    # The runtime has kernels for two axes only.
    b, axes = op.b, stated_axes(op, op.input, op.output, kernel_of(op, axis_count(op) or 2))
    groups, fields = op.attr("group", 1), op.attr("offset_group", 1)
    elements, windows = product(a.kernel for a in axes), product(a.count for a in axes)
    x, w, mask = by_channel(wide(op.input)), wide(op[1]), op.optional(4)
    kernel = w.reshape([groups, w.size(0) // groups, w.size(1) * elements])
    wanted = [i for i in (0, 2, 4) if op.needs(i)]

    # One image at a time, since its patches are many times its size.
    def step(n: Tensor, dw: Tensor) -> list[Tensor]:
        def part(batch: Tensor, *shape: Size) -> Tensor:
            return wide(batch.op("Gather", n)).reshape(shape)

        offsets = part(op[2], fields, elements, len(axes), windows)
        sampler = _deformed_sampler(part(x, fields, -1, x.size(2)), offsets, axes)
        dy, read = part(grad, groups, -1, windows), sampler.values()
        gate = read.like(1) if mask is None else part(mask, fields, 1, -1)
        dpatches = (kernel.transpose([0, 2, 1]) @ dy).reshape([fields, -1, elements * windows])
        if op.needs(1):
            dw = dw + dy @ (read * gate).reshape([groups, -1, windows]).transpose([0, 2, 1])
        moves = sampler.to_coordinates(dpatches * gate)
        doffsets = b.concat([move.reshape([fields, elements, 1, windows]) for move in moves], 2)
        found = {0: sampler.to_image(dpatches * gate), 2: doffsets, 4: (dpatches * read).sum(1)}
        return [dw, *(found[i] for i in wanted)]

    results = b.loop(x.size(0), [kernel.zeros_like()], step)
    grads = {i: g.reshape_like(op[i]) for i, g in zip([1, *wanted], results, strict=True)}
    return [channel_sum(grad) if i == 3 else grads.get(i) for i in range(5)]
