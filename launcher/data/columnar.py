"""Arrow's tables as the rows that JSON would give: Parquet, Arrow files, and datasets' own."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from launcher.data.rows import JSON, Row

_BATCH_ROWS = 256


def read_parquet(path: Path) -> Iterator[Row]:
    with path.open("rb") as stored:
        file = pyarrow.parquet.ParquetFile(stored, arrow_extensions_enabled=True)
        yield from _rows(file.iter_batches(_BATCH_ROWS), str(path), file.metadata.num_rows)


def read_arrow(path: Path) -> Iterator[Row]:
    """Mapped, not loaded."""
    with pa.memory_map(str(path)) as mapped:
        opener = pa.ipc.open_file if mapped.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
        table = opener(mapped).read_all()
        yield from _rows(table.to_batches(_BATCH_ROWS), str(path), len(table))


def read_dataset(dataset: Any, name: str) -> Iterator[Row]:
    """In Arrow's form, so that no saved format applies and no picture is decoded."""
    return _rows(dataset.with_format("arrow").iter(_BATCH_ROWS), name, len(dataset))


def _rows(batches: Iterable[Any], name: str, total: int) -> Iterator[Row]:
    number = 0
    for batch in batches:
        kinds = {field.name: field.type for field in batch.schema}
        for columns in batch.to_pylist():
            number += 1
            plain = {key: _plain(value, kinds[key]) for key, value in columns.items()}
            yield Row(plain, name, number, number / total)


def _plain(value: Any, kind: Any) -> Any:
    if isinstance(value, str):
        return JSON.decode(value) if isinstance(kind, pa.JsonType) else value
    if isinstance(value, float) and kind == pa.float32():  # else 1.1 has 16 digits
        return float(str(np.float32(value)))
    if isinstance(value, dict) and isinstance(kind, pa.StructType):
        # Arrow gives each object the keys of all the others, with null for those that it lacked.
        return {
            k: _plain(each, kind.field(k).type) for k, each in value.items() if each is not None
        }
    if isinstance(value, list) and isinstance(kind, pa.MapType):
        return {str(key): _plain(each, kind.item_type) for key, each in value}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_plain(each, getattr(kind, "value_type", None)) for each in value]
    return value
