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
    count, by_rows = len(jax.tree.leaves(rows)[0]), jax.P(mesh.axis_names)
    if mesh.empty or mesh.manual_axes or not count:  # or the caller has shared them out already
        return function(rows, shared)

    def shared_out(rows: Any, shared: Any) -> Any:
        padded = jax.tree.map(lambda x: jnp.pad(x, ((0, -count % mesh.size), (0, 0)), "edge"), rows)
        specs: dict[str, Any] = {"in_specs": (by_rows, jax.P()), "out_specs": by_rows, "check_vma": False}
        return jax.tree.map(
            lambda x: x[:count], jax.shard_map(function, mesh=get_abstract_mesh(), **specs)(padded, shared)
        )

    with use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            return auto_axes(shared_out, out_sharding=jax.P(*layouts[0].spec[:1]))(rows, shared)
        return shared_out(rows, shared)
