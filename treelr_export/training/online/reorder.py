"""Put the rows of an Arrow stream in a given order, through a file, so that memory stays bounded."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import IO

import numpy as np
import pyarrow as pa

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Ints

_BUCKET_BYTES = 32 << 20
_BUCKET_ROWS = 1 << 18
_CHANGED = "A table changed while it was read. Run the command again once its files are complete."


def reordered(tables: Iterable[pa.Table], ranks: Array, spool: IO[bytes]) -> Iterator[pa.Table]:
    """At least one table. `ranks` has each row's position in the result, or -1 to leave it out.

    Rows go to `spool` in buckets of consecutive ranks, and each bucket is then sorted in memory.
    """
    pieces: dict[int, list[tuple[int, int, int]]] = defaultdict(list)  # offset, bytes of ranks, bytes of rows
    n_read = bucket_rows = 0
    for table in tables:
        table_ranks = np.asarray(ranks[n_read : n_read + len(table)])
        if len(table_ranks) < len(table):
            raise TreeLRError(_CHANGED)
        if not n_read:
            yield table.slice(0, 0)
            bucket_rows = min(max(_BUCKET_BYTES * len(table) // max(table.nbytes, 1), 1), _BUCKET_ROWS)
        n_read += len(table)
        order = np.argsort(table_ranks)[np.count_nonzero(table_ranks < 0) :]
        buckets, starts = np.unique(table_ranks[order] // bucket_rows, return_index=True)
        for bucket, (start, stop) in zip(buckets.tolist(), pairwise([*starts, len(order)]), strict=True):
            rows, offset = order[start:stop], spool.tell()
            sizes = spool.write(table_ranks[rows].tobytes()), spool.write(_serialized(_take(table, rows)))
            pieces[bucket].append((offset, *sizes))
    if n_read != len(ranks):
        raise TreeLRError(_CHANGED)
    for bucket in sorted(pieces):
        bucket_ranks, parts = [], []
        for offset, rank_bytes, row_bytes in pieces[bucket]:
            spool.seek(offset)
            bucket_ranks.append(np.frombuffer(spool.read(rank_bytes), ranks.dtype))
            parts.append(pa.ipc.open_stream(spool.read(row_bytes)).read_all())
        yield _take(pa.concat_tables(parts), np.argsort(np.concatenate(bucket_ranks)))


def _serialized(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _take(table: pa.Table, rows: Ints) -> pa.Table:
    def take(column: pa.ChunkedArray) -> pa.Array:
        try:
            return column.take(rows)
        except pa.ArrowNotImplementedError:  # as for the view types
            whole = column.combine_chunks()
            return pa.concat_arrays([whole.slice(row, 1) for row in rows.tolist()])

    return pa.Table.from_arrays([take(column) for column in table.columns], schema=table.schema)
