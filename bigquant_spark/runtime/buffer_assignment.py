"""Assigns a buffer to each value, and reuses the buffers of dead values, so that the working set stays in cache."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from bigquant_spark.graph import Graph, Node, TensorType
from bigquant_spark.graph.analysis import find_dead_values
from bigquant_spark.native import MemoryOwner, NativeMemory, StaticQuantParams, TensorBuffer
from bigquant_spark.runtime.micro_batches import Capacity


class _Arena:
    """A pool of reference-counted buffers."""

    def __init__(self, owner: MemoryOwner) -> None:
        self._owner = owner
        self._free_buffers: list[NativeMemory] = []
        self._reference_counts: Counter[NativeMemory] = Counter()

    def acquire_buffer(self, nbytes: int) -> NativeMemory:
        """Prefers the most recently freed buffer that is large enough, which is the likeliest to be in cache."""
        memory = next((free for free in reversed(self._free_buffers) if nbytes <= free.nbytes), None)
        if memory is None:
            memory = self._owner.allocate(nbytes)
        else:
            self._free_buffers.remove(memory)
        self.add_reference(memory)
        return memory

    def add_reference(self, memory: NativeMemory) -> None:
        self._reference_counts[memory] += 1

    def drop_reference(self, memory: NativeMemory) -> None:
        self._reference_counts[memory] -= 1
        if not self._reference_counts[memory]:
            self._free_buffers.append(memory)

    def is_shared(self, memory: NativeMemory) -> bool:
        return self._reference_counts[memory] > 1


class BufferAssignment:
    """The buffers of a plan under construction. `buffers` maps each value that has been produced to its own."""

    def __init__(
        self, graph: Graph, types: Mapping[str, TensorType], capacity: Capacity, owner: MemoryOwner
    ) -> None:
        self.buffers: dict[str, TensorBuffer] = {}
        self._types = types
        self._capacity = capacity
        self._arena = _Arena(owner)
        self._dead_values = find_dead_values(graph)
        self._overwritable_values: set[str] = set()
        # The memory to free with each value. The key None is for the temporaries of the current nodes.
        self._references: defaultdict[str | None, list[NativeMemory]] = defaultdict(list)

    @contextmanager
    def open_scope(self, nodes: Sequence[Node]) -> Iterator[None]:
        """Surrounds the lowering of `nodes`, one node or a fused block, and then frees the buffers that are dead.

        Nothing is freed sooner, since the last layer of a block writes while the first still reads.
        """
        dead_values = [value for node in nodes for value in self._dead_values[node]]
        use_counts = Counter(value for node in nodes for value in (*node.inputs, *node.outputs))
        self._overwritable_values = {value for value in dead_values if use_counts[value] == 1}
        yield
        for value in (None, *dead_values):
            for memory in self._references.pop(value, ()):
                self._arena.drop_reference(memory)

    def get_capacity(self, value: str) -> int:
        """Returns the maximum number of items of `value` in a micro-batch."""
        return self._capacity.max_tokens if self._types[value].is_ragged else self._capacity.max_rows

    def allocate_memory(self, value: str | None, nbytes: int) -> NativeMemory:
        """Returns `nbytes` bytes that live as long as `value`, or for None until the current scope ends."""
        memory = self._arena.acquire_buffer(nbytes)
        self._references[value].append(memory)
        return memory

    def allocate_elements(self, value: str, dtype: str) -> NativeMemory:
        """Returns memory for the elements of `value` as `dtype`, which lives as long as `value`."""
        element_count = self.get_capacity(value) * self._types[value].item_size
        return self.allocate_memory(value, element_count * np.dtype(dtype).itemsize)

    def allocate_value(self, value: str, qparams: StaticQuantParams | None) -> TensorBuffer:
        """Assigns `value` a buffer of its own, which is u8 if there are `qparams`."""
        dtype = "uint8" if qparams else self._types[value].dtype
        self.buffers[value] = TensorBuffer(self.allocate_elements(value, dtype), qparams)
        return self.buffers[value]

    def alias_value(self, value: str, source: str, qparams: StaticQuantParams | None) -> TensorBuffer:
        """Assigns `value` the memory of `source`, with `qparams` or else with those of `source`."""
        buffer = self.buffers[source]
        self._arena.add_reference(buffer.memory)
        self._references[value].append(buffer.memory)
        self.buffers[value] = TensorBuffer(buffer.memory, qparams or buffer.qparams)
        return self.buffers[value]

    def allocate_in_place(self, value: str, operand: str, qparams: StaticQuantParams | None) -> TensorBuffer:
        """As `allocate_value`, but overwrites `operand` if it has the same dtype and nothing else reads it."""
        buffer = self.buffers[operand]
        has_same_dtype = (buffer.qparams is None) == (qparams is None)
        if (
            has_same_dtype
            and operand in self._overwritable_values
            and not self._arena.is_shared(buffer.memory)
        ):
            return self.alias_value(value, operand, qparams)
        return self.allocate_value(value, qparams)
