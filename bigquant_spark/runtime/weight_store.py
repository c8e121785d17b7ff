"""The packed weights of a session, which all its plans share."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from bigquant_spark.graph import Graph, Node
from bigquant_spark.native import MemoryOwner, WeightDescriptor

if TYPE_CHECKING:  # slow to import, and only Spark's workers need it
    from bigquant_spark.runtime.shared_weight_cache import SharedWeightCache


class WeightStore:
    """Packs each weight of `graph` when a plan first needs it.

    Attributes:
        shared_cache: If set, packed weights come from this cache, in place of private memory.
    """

    def __init__(self, graph: Graph) -> None:
        self.shared_cache: SharedWeightCache | None = None
        self._node_indices = {node: index for index, node in enumerate(graph.nodes)}
        self._descriptors: dict[tuple[Node, str], WeightDescriptor] = {}
        self._owner = MemoryOwner()

    def get_descriptor(
        self, node: Node, key: str, create: Callable[[], WeightDescriptor]
    ) -> WeightDescriptor:
        """Returns the packed weight `key` of `node`. The first call takes ownership of the result of `create`."""
        descriptor = self._descriptors.get((node, key))
        if descriptor is None:
            descriptor = self._owner.own(create())
            cache_key = f"{self._node_indices[node]} {key} {descriptor.precision} {descriptor.params}"
            cache = self.shared_cache
            descriptor.pack_weights(partial(cache.get_packed_weights, cache_key) if cache else None)
            self._descriptors[node, key] = descriptor
        return descriptor

    def release(self) -> None:
        self._owner.release()
        self._descriptors.clear()
