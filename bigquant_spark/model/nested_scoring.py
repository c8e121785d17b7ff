"""Scores rows that consist of items, such as the elements of a list or the chunks of a text."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from bigquant_spark.model.scoring import ScoreResult, raise_first_error
from bigquant_spark.preprocessing import Column, Preprocessor, RowErrors, arrow
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.preprocessing.rows import slice_columns
from bigquant_spark.preprocessing.splitting import ListSplitter, RowSplitter, SplitRows, is_list_column

type ScoreFunction = Callable[[Sequence[Column]], ScoreResult]
type ErrorFunction = Callable[[Sequence[Column]], Mapping[int, str]]


def find_splitters(preprocessor: Preprocessor, columns: Sequence[Column]) -> list[RowSplitter]:
    """The splitters that convert `columns` to the rows that `preprocessor` takes, outermost first."""
    has_lists = tuple(map(is_list_column, columns)) if preprocessor.accepts_lists else ()
    return list_splitters(preprocessor, has_lists)


def list_splitters(preprocessor: Preprocessor, has_lists: tuple[bool, ...]) -> list[RowSplitter]:
    """As `find_splitters`, given whether each column holds lists."""
    splitters = ListSplitter(has_lists) if any(has_lists) else None, preprocessor.splitter
    return [splitter for splitter in splitters if splitter]


def score_nested_rows(
    splitters: Sequence[RowSplitter], score_items: ScoreFunction, columns: Sequence[Column], threads: int
) -> ScoreResult:
    """Applies `splitters` in turn, scores the items, and nests their predictions.

    A row is invalid if one of its items is, and truncated if one of its items is.
    """
    if not splitters:
        return score_items(columns)
    splitter, *inner_splitters = splitters
    results = []
    for _, split in _iterate_splits(splitter, columns, threads):
        items = score_nested_rows(inner_splitters, score_items, split.columns, threads)
        results.append(nest_results(splitter, split, items))
    if len(results) == 1:
        return results[0]
    result = pa.concat_arrays([scored.result for scored in results])
    return ScoreResult(result, np.concatenate([scored.is_truncated for scored in results]))


def iterate_items(splitters: Sequence[RowSplitter], columns: Sequence[Column]) -> Iterator[Sequence[Column]]:
    """Yields columns of the innermost items. Raises InputError for a row that cannot be split."""
    if not splitters:
        yield columns
        return
    for start, split in _iterate_splits(splitters[0], columns, 1):
        raise_first_error(split.errors, start)
        yield from iterate_items(splitters[1:], split.columns)


def find_row_errors(
    splitters: Sequence[RowSplitter], find_item_errors: ErrorFunction, columns: Sequence[Column]
) -> Mapping[int, str]:
    """The error of each row that cannot be split or has an invalid item, by its index."""
    if not splitters:
        return find_item_errors(columns) if len(columns[0]) else {}
    errors: dict[int, str] = {}
    for start, split in _iterate_splits(splitters[0], columns, 1):
        split_errors = RowErrors(split.errors)
        item_errors = find_row_errors(splitters[1:], find_item_errors, split.columns)
        split_errors.merge_item_errors(item_errors, split.item_counts)
        errors |= {start + row: error for row, error in split_errors.items()}
    return errors


def read_errors(result: pa.StructArray) -> dict[int, str]:
    """The errors in the `result` of a `ScoreResult`, by row index."""
    errors = result.field("prediction_error")
    return {row: errors[row].as_py() for row in np.flatnonzero(~arrow.get_null_mask(errors)).tolist()}


def _iterate_splits(
    splitter: RowSplitter, columns: Sequence[Column], threads: int
) -> Iterator[tuple[int, SplitRows]]:
    """Yields at least one split, even of no rows, each with the index of its first row."""
    row_count = len(columns[0])
    if not row_count:
        yield 0, splitter.split_rows([[] for _ in columns])
    step = splitter.max_batch_rows * threads
    for start in range(0, row_count, step):
        yield start, splitter.split_rows(slice_columns(columns, start, min(start + step, row_count)))


def nest_results(splitter: RowSplitter, split: SplitRows, items: ScoreResult) -> ScoreResult:
    row_count = len(split.item_counts)
    errors = RowErrors(split.errors)
    errors.merge_item_errors(read_errors(items.result), split.item_counts)
    predictions = splitter.build_lists(split, items.result.field("prediction"))
    if errors:
        is_valid = errors.get_valid_mask(row_count)
        predictions = arrow.scatter_values(predictions.filter(arrow.build_number_array(is_valid)), is_valid)
    is_truncated = np.zeros(row_count, bool)
    is_truncated[np.repeat(np.arange(row_count), split.item_counts)[items.is_truncated]] = True
    fields = {"prediction": predictions, "prediction_error": arrow.build_string_array(errors, row_count)}
    return ScoreResult(arrow.build_struct_array(fields), is_truncated)
