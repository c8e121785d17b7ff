"""Opens text files as streams, on the driver and in tasks, on any file system that Spark reads."""

import codecs
import contextlib
import functools
import io
import itertools
import math
import operator
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from bigquant_spark.errors import InputError
from bigquant_spark.native import split_evenly
from bigquant_spark.spark.io.listing import (
    HIDDEN_FROM_SPARK_REASON,
    InputFile,
    SkippedFile,
    get_compression_suffix,
)
from bigquant_spark.spark.io.paths import (
    HadoopPath,
    escape_glob,
    find_common_directory,
    is_hidden_from_spark,
    normalize_uri,
    resolve_arrow_location,
)
from bigquant_spark.spark.io.split_scheduler import check_spark_can_read
from bigquant_spark.spark.session import count_task_slots, get_java_class
from bigquant_spark.spark.tasks import (
    Batches,
    create_task_indices,
    map_on_executors,
    read_task_indices,
    sample_evenly,
)
from bigquant_spark.storage import is_reachable, open_file

# The placeholder for bytes that are invalid in the encoding. No valid text contains a lone surrogate.
UNDECODABLE = "\udcff"
codecs.register_error("bigquant_mark", lambda error: (UNDECODABLE, error.end))

BLOCK_SIZE = 1 << 20
_CHUNK_BYTES = 1 << 20
_SAMPLE_CHARACTERS = 1 << 16
_MIN_SPLIT_BYTES = 4 << 20
_TASK_BYTES = 128 << 20
_MAX_SMALL_INPUT_BYTES = 1 << 20
_MAX_SMALL_INPUT_FILES = 64
_ASSUMED_COMPRESSION_RATIO = 10
_ARROW_CODECS = {"": None, ".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2"}

# Takes a task's input batches, and yields the path and the text of each of its files.
StreamOpener = Callable[[Batches], Iterator[tuple[str, TextIO]]]


class _TextSplit(NamedTuple):
    """The lines of a file that start within `byte_range`."""

    file: InputFile
    location: str
    byte_range: range


class TextFiles:
    """The files of a text input, which tasks read with pyarrow or, if `spark_reason` is set, through Spark."""

    def __init__(
        self,
        spark: SparkSession,
        files: Sequence[InputFile],
        encoding: str,
        spark_reason: str | None = None,
        slot_count: int | None = None,
    ) -> None:
        """`spark_reason`, if set, forces Spark's reader and states why. `slot_count` overrides the session's."""
        self.spark = spark
        self.slot_count = slot_count or count_task_slots(spark)
        self._encoding = encoding
        self._locations: dict[str, str] = {}
        self.spark_reason = spark_reason or self._locate_files(files)
        self.files = list(files)
        self.skipped_files: list[SkippedFile] = []
        if self.spark_reason and files:
            check_spark_can_read(spark, files[0].path, self.spark_reason)
            hidden = [file.path for file in files if is_hidden_from_spark(file.path)]
            self.skip_files(hidden, HIDDEN_FROM_SPARK_REASON)

    def _locate_files(self, files: Sequence[InputFile]) -> str | None:
        """Resolves the pyarrow locations, or returns the reason why Spark's reader is required."""
        if not files:
            return None
        # All files come from one path or glob, so they are on one file system.
        directory = find_common_directory([file.path for file in files]) + "/"
        base = resolve_arrow_location(self.spark, directory)
        if not base:
            return f"only Hadoop can reach {directory}"
        if unsupported := {get_compression_suffix(file.path) for file in files} - _ARROW_CODECS.keys():
            return f"only Hadoop decompresses {min(unsupported)} files"
        locations = {file.path: posixpath.join(base, file.path.removeprefix(directory)) for file in files}
        probed = sample_evenly(list(locations.values()), count_task_slots(self.spark))
        if not (is_reachable(probed[0]) and all(map_on_executors(self.spark, is_reachable, probed))):
            return f"the workers cannot open {directory}"
        self._locations = locations
        return None

    def skip_files(self, paths: Sequence[str], reason: str) -> None:
        excluded = set(paths)
        self.files = [file for file in self.files if file.path not in excluded]
        self.skipped_files += [SkippedFile(path, reason) for path in paths]

    def is_small(self) -> bool:
        """Whether the driver reads all files in less time than Spark takes to start a job."""
        if len(self.files) > _MAX_SMALL_INPUT_FILES:
            return False
        return sum(map(_estimate_uncompressed_size, self.files)) <= _MAX_SMALL_INPUT_BYTES

    def estimate_line_count(self) -> int:
        """Extrapolated from the start of the first file."""
        with self.open_on_driver(self.files[0]) as stream:
            sample = stream.read(_SAMPLE_CHARACTERS)
        total_bytes = sum(map(_estimate_uncompressed_size, self.files))
        return total_bytes * (1 + sample.count("\n")) // (1 + len(sample))

    def open_on_driver(self, file: InputFile) -> TextIO:
        if self._locations:
            split = _TextSplit(file, self._locations[file.path], range(file.size))
            return _decode_chunks(_read_with_arrow(split), self._encoding)
        return _decode_chunks(self._read_with_hadoop(file.path), self._encoding)

    def _read_with_hadoop(self, path: str) -> Iterator[bytes]:
        file = HadoopPath(self.spark, path)
        factory = get_java_class(self.spark, "org.apache.hadoop.io.compress.CompressionCodecFactory")
        codec = factory(file.java_file_system.getConf()).getCodec(file.java_path)
        with contextlib.closing(file.java_file_system.open(file.java_path)) as source:
            stream = codec.createInputStream(source) if codec else source
            yield from iter(lambda: bytes(stream.readNBytes(1 << 16)), b"")

    def create_tasks(
        self, is_splittable: bool, max_files: int | None = None
    ) -> tuple[DataFrame, StreamOpener]:
        """A DataFrame for `mapInArrow`, and the function that turns its batches into streams.

        Args:
            is_splittable: Whether a stream may be any range of a file's lines instead of the whole file.
            max_files: If set, one task reads this many evenly spaced files.
        """
        files = sample_evenly(self.files, max_files) if max_files else self.files
        # Splitting searches for the byte 0x0A, which must be the line feed.
        is_splittable = is_splittable and "\n".encode(self._encoding) == b"\n"
        if self.spark_reason:
            return self._read_lines(files, is_splittable), functools.partial(_join_lines, self._encoding)
        total_bytes = sum(file.size for file in files) + 1
        task_count = 1 if max_files else max(self.slot_count, total_bytes // _TASK_BYTES)
        splits_by_task: dict[int, list[_TextSplit]] = defaultdict(list)
        offset = 0
        for file in files:
            split_count = 1
            if is_splittable and not get_compression_suffix(file.path):
                spanned_task_count = math.ceil(file.size * task_count / total_bytes)
                split_count = max(1, min(file.size // _MIN_SPLIT_BYTES, spanned_task_count))
            for byte_range in split_evenly(file.size, split_count) or [range(0)]:
                # A split belongs to the task whose part of the input contains its midpoint.
                task_index = (offset + len(byte_range) // 2) * task_count // total_bytes
                splits_by_task[task_index].append(_TextSplit(file, self._locations[file.path], byte_range))
                offset += len(byte_range)
        tasks = list(splits_by_task.values())
        open_streams = functools.partial(_open_splits, tasks, self._encoding)
        return create_task_indices(self.spark, len(tasks)), open_streams

    def _read_lines(self, files: Sequence[InputFile], is_splittable: bool) -> DataFrame:
        """The stored bytes between line feeds, in order."""
        session = self.spark
        if not is_splittable:  # in a copy of the session, so that these settings affect no other scan
            session = SparkSession(self.spark.sparkContext, self.spark._jsparkSession.cloneSession())
            for key in "maxPartitionBytes", "openCostInBytes":
                session.conf.set(f"spark.sql.files.{key}", str(max(file.size for file in files) + 1))
        paths = [escape_glob(file.path) for file in files]
        lines = session.read.text(paths, lineSep="\n", recursiveFileLookup=True)
        return lines.select("_metadata.file_path", F.col("value").cast("binary"))


def _estimate_uncompressed_size(file: InputFile) -> int:
    return file.size * _ASSUMED_COMPRESSION_RATIO if get_compression_suffix(file.path) else file.size


def replace_undecodable(text: str) -> str:
    return text.replace(UNDECODABLE, "\N{REPLACEMENT CHARACTER}")


def _open_splits(
    tasks: list[list[_TextSplit]], encoding: str, batches: Batches
) -> Iterator[tuple[str, TextIO]]:
    for task_index in read_task_indices(batches):
        for split in tasks[task_index]:
            yield split.file.path, _decode_chunks(_read_with_arrow(split), encoding)


def _read_with_arrow(split: _TextSplit) -> Iterator[bytes]:
    file, location, byte_range = split
    try:
        with open_file(location) as source:
            if (size := source.size()) != file.size:
                raise InputError(f"{file.path} had {file.size} bytes when it was listed, and now has {size}.")
            codec = _ARROW_CODECS[get_compression_suffix(location)]
            if size and codec:
                stream = pa.CompressedInputStream(source, codec)
                yield from iter(lambda: stream.read(_CHUNK_BYTES), b"")
                return
            start = _find_line_start(source, byte_range.start)
            stop = _find_line_start(source, byte_range.stop)
            for offset in range(start, stop, _CHUNK_BYTES):
                yield source.read_at(min(_CHUNK_BYTES, stop - offset), offset)
    except OSError as error:
        raise InputError(f"{file.path} cannot be read: {error}") from error


def _find_line_start(source: pa.NativeFile, offset: int) -> int:
    """The first offset from `offset` on that starts a line, or else the file's size."""
    while 0 < offset < source.size():
        if (index := source.read_at(_CHUNK_BYTES, offset - 1).find(b"\n")) >= 0:
            return offset + index
        offset += _CHUNK_BYTES
    return min(offset, source.size())


def _join_lines(encoding: str, batches: Batches) -> Iterator[tuple[str, TextIO]]:
    """Reassembles each file's stream from the rows of `_read_lines`."""

    def join_runs() -> Iterator[tuple[str, bytes]]:
        for batch in batches:
            for uri in batch.column(0).unique():
                lines = batch.column(1).filter(pc.equal(batch.column(0), uri))
                yield uri.as_py(), b"\n".join(lines.to_pylist())

    def restore_line_feeds(runs: Iterator[tuple[str, bytes]]) -> Iterator[bytes]:
        size = 0
        for index, (_, run) in enumerate(runs):
            chunk = b"\n" + run if index else run
            yield chunk
            size += len(chunk)
        if size % 2:  # Spark drops a final 0x0A byte, which in big-endian UTF-16 is half of a character
            yield b"\n"

    for uri, runs in itertools.groupby(join_runs(), operator.itemgetter(0)):
        yield normalize_uri(uri), _decode_chunks(restore_line_feeds(runs), encoding)


def _decode_chunks(chunks: Iterator[bytes], encoding: str) -> TextIO:
    return io.TextIOWrapper(io.BufferedReader(_ChunkStream(chunks)), encoding, "bigquant_mark", newline="")


class _ChunkStream(io.RawIOBase):
    """A readable file over an iterator of byte strings."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._current = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._current.readinto(buffer):
            return size
        self._current = io.BytesIO(next(self._chunks, b""))
        return self._current.readinto(buffer)
