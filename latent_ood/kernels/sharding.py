"""Sharing rows among several devices, inside `jit`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import auto_axes, get_abstract_mesh, use_abstract_mesh


def over_devices(function: Callable[[Any, Any], Any], rows: Any, shared: Any) -> Any:
    """`function(rows, shared)`, which treats each row alone, on every device that its arguments lie on.

    Each device takes its part of the rows and all that is shared, so loops may run longer on one than on another.
    """
    layouts = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves((rows, shared))]
    mesh = max((layout.mesh for layout in layouts), key=lambda mesh: mesh.size)
    count = len(jax.tree.leaves(rows)[0])
    if mesh.empty or mesh.manual_axes or not count:  # or the caller has shared them out already
        return function(rows, shared)
    # Where types say how rows are split, that holds: `vmap` may have taken the other axes.
    by_rows = jax.P(*layouts[0].spec[:1]) if mesh.explicit_axes else jax.P(mesh.axis_names)

    def shared_out(rows: Any, shared: Any) -> Any:
        if not any(by_rows) or count == 1:
            return function(rows, shared)
        padded = jax.tree.map(lambda x: jnp.pad(x, [(0, -count % mesh.size)] + [(0, 0)] * (x.ndim - 1), "edge"), rows)
        specs: dict[str, Any] = {"in_specs": (by_rows, jax.P()), "out_specs": by_rows, "check_vma": False}
        found = jax.shard_map(function, mesh=get_abstract_mesh(), **specs)(padded, shared)
        return jax.tree.map(lambda x: x[:count], found)

    with use_abstract_mesh(mesh):
        return (auto_axes(shared_out, out_sharding=by_rows) if mesh.explicit_axes else shared_out)(rows, shared)
