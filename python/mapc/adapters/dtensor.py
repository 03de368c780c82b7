"""FSDP2 and tensor parallelism in torch itself, where a parameter is a DTensor and its local part a box."""

import math
from dataclasses import replace
from typing import Any

from .._holding import Held, Holding
from ..errors import UsageError
from .module import classes


def reshard(module: Any) -> None:
    """After a forward pass, FSDP may leave gathered copies in place of the shards. Freeing them is local."""
    for inner in module.modules():
        if "FSDPModule" in classes(inner):
            inner.reshard()


def shards(tensors: list[Held]) -> Holding | None:
    distributed = [held.data for held in tensors if "DTensor" in classes(held.data)]
    if not distributed:
        return None
    found = [local(held) if "DTensor" in classes(held.data) else held for held in tensors]

    # Processes are copies of each other along the axes of the largest mesh that split nothing.
    mesh = max((tensor.device_mesh for tensor in distributed), key=lambda mesh: mesh.size())
    splitting = set()
    for tensor in distributed:
        names = tensor.device_mesh.mesh_dim_names or ()
        for axis in (axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()):
            if names and names[axis] in (mesh.mesh_dim_names or ()):
                splitting.add(mesh.mesh_dim_names.index(names[axis]))
            else:
                splitting.update([axis] if tensor.device_mesh == mesh else range(mesh.ndim))
    place = {"dp": 0, "shard": 0, "shards": math.prod(mesh.size(axis) for axis in splitting)}
    place["copies"] = mesh.size() // place["shards"]
    for axis, coordinate in enumerate(mesh.get_coordinate()):
        key = "shard" if axis in splitting else "dp"
        place[key] = place[key] * mesh.size(axis) + coordinate
    return Holding(found, place)


def arrangement(tensors: list[Held]) -> str:
    """FSDP alone cuts all parameters alike, along one axis of its mesh. With anything else, the mesh is described."""
    distributed = [held.parameter for held in tensors if "DTensor" in classes(held.parameter)]
    if not distributed:
        return ""
    kinds = {(tensor.device_mesh, tuple(tensor.placements)) for tensor in distributed}
    cuts = sum(not placement.is_replicate() for placement in distributed[0].placements)
    has_whole = any(held.extent is None and getattr(held.parameter, "requires_grad", False) for held in tensors)
    if len(kinds) == 1 and cuts == 1 and not has_whole:
        return ""
    mesh = max((tensor.device_mesh for tensor in distributed), key=lambda mesh: mesh.size())
    return f"mesh {mesh.mesh_dim_names} {tuple(mesh.shape)}"


def local(held: Held) -> Held:
    tensor = held.data
    mesh, own = tensor.device_mesh, tensor._local_tensor.detach()
    start, size = [0] * tensor.ndim, list(tensor.shape)
    cuts = [(axis, placement) for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if any(not hasattr(placement, "dim") for _, placement in cuts):
        raise UsageError(f"{held.name} has the placements {tensor.placements}; redistribute it to Shard or Replicate")
    orders = [list(entry.mesh_dims) for entry in getattr(tensor._spec, "shard_order", None) or ()]
    if any(axes != sorted(axes) for axes in orders) and not any(hasattr(cut, "split_factor") for _, cut in cuts):
        raise UsageError(f"{held.name} has a shard_order other than that of its mesh; redistribute it")
    # FSDP's strided shard cuts what tensor parallelism has cut already.
    done: list[tuple[int, int]] = []
    for axis, placement in sorted(cuts, key=lambda cut: getattr(cut[1], "split_factor", 1) > 1):
        if math.prod(mesh.size(other) for other, dim in done if other > axis and dim == placement.dim) != getattr(
            placement, "split_factor", 1
        ):
            raise UsageError(f"{held.name} has the placements {tensor.placements}, which do not make a box")
        each = -(-size[placement.dim] // mesh.size(axis))
        first = min(each * mesh.get_coordinate()[axis], size[placement.dim])
        start[placement.dim] += first
        size[placement.dim] = min(each, size[placement.dim] - first)
        done.append((axis, placement.dim))
    if math.prod(size) != own.numel():
        raise UsageError(f"{held.name} holds {list(own.shape)} here, and its placements give {size}")
    return replace(
        held, data=own if own.numel() else own.new_empty(size), whole_shape=tensor.shape, extent={"box": start}
    )
