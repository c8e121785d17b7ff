"""Matches columns to a graph's inputs, or to the columns that a model was calibrated on."""

from collections.abc import Sequence

from bigquant_spark.errors import InputError
from bigquant_spark.graph import Graph


def order_column_names(
    graph: Graph, names: list[str], column_names: Sequence[str] | None = None
) -> list[str]:
    """`names` in the order of the graph's inputs, or of the `column_names` that the model was calibrated on."""
    if graph.inputs.keys() == set(names):
        return list(graph.inputs)
    has_scalar_inputs = all(
        tensor.item_size == 1 and not tensor.is_ragged for tensor in graph.inputs.values()
    )
    if has_scalar_inputs and graph.inputs.keys() < set(names):  # a pipeline drops its other columns
        return list(graph.inputs)
    if len(graph.inputs) <= 1 or graph.inputs.keys().isdisjoint(names):
        return match_column_names(names, column_names)
    if len(names) > len(graph.inputs):
        ordered_names = match_column_names(names, column_names)
        if _can_group_by_position(graph, ordered_names):
            return ordered_names
    raise InputError(f"The model's inputs are {list(graph.inputs)}, but the columns are {names}.")


def _can_group_by_position(graph: Graph, names: list[str]) -> bool:
    """Whether the inputs can take consecutive groups of `names`, so that each gets any column with its own name."""
    starts = {0}
    for input_name, input_type in graph.inputs.items():
        groups = [range(start, start + count) for start in starts for count in (1, input_type.item_size)]
        if input_name in names:
            index = names.index(input_name)
            groups = [group for group in groups if index in group]
        starts = {group.stop for group in groups if group.stop <= len(names)}
    return len(names) in starts


def match_column_names(names: list[str], expected: Sequence[str] | None) -> list[str]:
    """`names` in the order of `expected`, ignoring letter case and surrounding whitespace.

    If not all names match, they are taken by position. That is ambiguous, and raises InputError, if one that does
    match is at another index.
    """
    if not expected or len(names) != len(expected):
        return names
    names_by_key = {normalize_name(name): name for name in names}
    keys = [normalize_name(name) for name in expected]
    if min(len(names_by_key), len(set(keys))) < len(names):  # only the exact spelling distinguishes them
        names_by_key = {name: name for name in names}
        keys = list(expected)
    if names_by_key.keys() == set(keys):
        return [names_by_key[key] for key in keys]
    for index, key in enumerate(keys):
        if names_by_key.get(key, names[index]) != names[index]:
            missing = [name for name, key in zip(expected, keys, strict=True) if key not in names_by_key]
            raise InputError(
                f"The model was calibrated with {expected[index]!r} at index {index}, but that column is at index "
                f"{names.index(names_by_key[key])}, and there is no column {missing[0]!r} to match the rest by name. "
                "Pass the columns in the order of `model.column_names`, or under those names."
            )
    return names


def normalize_name(name: str) -> str:
    return name.strip().casefold()
