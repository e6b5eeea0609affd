"""JAX's arrays and typed random keys. Import this module only where there are some."""

from __future__ import annotations

import functools
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import ElementType, element_type
from ptreecli.arrays.facts import Facts
from ptreecli.arrays.windows import Shape
from ptreecli.errors import UsageError
from ptreecli.frameworks.pieces import Pieces, Process
from ptreecli.sharding import jax_bridge
from ptreecli.sharding.placement import Placement
from ptreecli.sharding.sharded import distinct_shards


def take_apart(array: Any) -> Pieces:
    if isinstance(array, jax.ShapeDtypeStruct):
        raise UsageError(
            "save: a ShapeDtypeStruct describes an array, but has no elements",
            hint="Save the array itself. Descriptions are for the `like` of load.",
        )
    jax_bridge.check_concrete(array, "save")
    is_key = jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)
    impl = str(jax.random.key_impl(array)) if is_key else None
    array = jax.random.key_data(array) if is_key else array
    try:
        sharding = Placement.of_jax(array.sharding).note(array.ndim)
    except UsageError:
        sharding = None  # Any sharding can be saved, though not every one can be spelled.
    facts, shards = Facts(prng_impl=impl, sharding=sharding), distinct_shards(array)
    process = None if array.is_fully_addressable else this_process()
    return Pieces(element_type(array.dtype), array.shape, shards, _to_host, facts, process, _keep)


def this_process() -> Process:
    return Process(jax.process_index(), jax.process_count())


def _keep(shards: list[Any]) -> list[Array]:
    """On a CPU these are views, and JAX neither frees nor donates memory that is viewed."""
    return list(jax.device_get(shards))


def _to_host(shard: Any, index: tuple[Any, ...]) -> Array:
    # A view on a CPU. Elsewhere JAX keeps a host copy of all that it fetches, so slice first.
    return np.asarray(np.asarray(shard)[index] if shard.device.platform == "cpu" else shard[index])


def placement_like(template: Any) -> Placement | None:
    """`eval_shape` gives no sharding, or one with no devices. Both mean the mesh of `set_mesh`."""
    sharding, mesh = template.sharding, getattr(jax.sharding, "get_mesh", lambda: None)()
    if sharding is None:
        if mesh is None or mesh.empty:
            return None
        sharding = NamedSharding(mesh, PartitionSpec())  # type: ignore[no-untyped-call, unused-ignore]
    elif isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        if mesh is None or mesh.shape_tuple != sharding.mesh.shape_tuple:
            raise UsageError(
                "load: the template's mesh has no devices",
                hint="Load inside jax.set_mesh, or give the template shardings on a real mesh.",
            )
        sharding = sharding.update(mesh=mesh)
    return Placement.of_jax(sharding)


def check_type(element: ElementType) -> None:
    """Refuse what JAX lacks, or would narrow in silence."""
    if objection := jax_bridge.objection(None, {}, (), element):
        raise UsageError(f"load: {objection[0]}", hint=objection[1])


def put(array: Any, placement: Placement | None = None) -> Any:
    """With no placement it is uncommitted: JAX may move it to wherever it is needed."""
    return jax.device_put(array, placement and placement.to_jax()).block_until_ready()


def weakened(array: Any) -> Any:
    """With the weak type that `jnp.asarray(1.0)` has. No function of JAX's sets it."""
    convert: Any = jax.lax.convert_element_type_p
    return convert.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def key_type(shape: Shape, element: ElementType, impl: str) -> str:
    """The dtype of the random keys that `as_keys` would make of such words."""
    words = jax.ShapeDtypeStruct(shape, element.numpy)  # type: ignore[no-untyped-call, unused-ignore]
    try:
        return str(jax.eval_shape(functools.partial(as_keys, impl=impl), words).dtype.name)
    except (TypeError, ValueError):
        raise UsageError(
            f"JAX cannot make {impl!r} random keys of {element.tag}{list(shape)}",
            hint="Load this leaf as plain words, with a uint32 template or no placement.",
        ) from None


def as_keys(words: Any, impl: str) -> Any:
    return jax.random.wrap_key_data(words, impl=impl)
