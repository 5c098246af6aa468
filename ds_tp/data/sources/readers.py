"""Reading the rows of text, JSON and Parquet files, and of `datasets` data sets."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ds_tp.config import DataConfig
from ds_tp.data.encode.shapes import (
    KNOWN_FIELDS,
    MEDIA_FIELDS,
    PREFERENCE_FIELDS,
    explain_missing_fields,
    shapes_by_rank,
)
from ds_tp.data.progress import Report
from ds_tp.data.sources.hf_datasets import import_extra, load_split
from ds_tp.data.sources.paths import HfSource, Source, kind
from ds_tp.data.sources.row import Row
from ds_tp.data.sources.textfile import json_rows, read_blocks, read_lines
from ds_tp.errors import UserError

_ROWS_AT_ONCE = 64


def read_rows(sources: Sequence[Source], config: DataConfig, report: Report) -> Iterator[Row]:
    """Yield the rows of all the sources, in order."""
    for index, source in enumerate(sources):

        def report_part(done: float, index: int = index) -> None:
            report((index + done) / len(sources))

        if isinstance(source, HfSource):
            yield from _hf_rows(source, config.text_field, report_part)
        elif kind(source) == ".parquet":
            yield from _parquet_rows(source, config.text_field, report_part)
        elif kind(source) != ".txt":
            yield from json_rows(source, report_part)
        elif config.pack:
            yield Row(f"{source}, from line", 1, {config.text_field: read_blocks(source, report_part)})
        else:
            for number, line in read_lines(source, report_part):
                yield Row(f"{source}, line", number, {config.text_field: line})


def _parquet_rows(path: Path, text_field: str, report: Report) -> Iterator[Row]:
    arrow, parquet = import_extra("pyarrow", path), import_extra("pyarrow.parquet", path)
    try:
        # Without a buffer size, pyarrow reads a row group at once, and one group may be the whole file.
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            columns, unread = _columns(path, file.schema_arrow, text_field)
            rows = (row for batch in file.iter_batches(_ROWS_AT_ONCE, columns=columns) for row in batch.to_pylist())
            yield from _table_rows(path, rows, unread, file.metadata.num_rows, report)
    except (OSError, UnicodeError, arrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from error


def _hf_rows(source: HfSource, text_field: str, report: Report) -> Iterator[Row]:
    table = load_split(source)
    columns, unread = _columns(source, table.data.schema, text_field)
    # Python's format, as only it decodes the columns that `datasets` stores as JSON.
    media = [name for name in columns if name in MEDIA_FIELDS and name != text_field]
    batches = (
        table.select_columns([name for name in columns if name not in media]).with_format(None).iter(_ROWS_AT_ONCE)
    )
    rows = (dict(zip(batch, values, strict=True)) for batch in batches for values in zip(*batch.values(), strict=True))
    if media:  # In Arrow's format, an image stays the bytes that it is stored as.
        stored = table.select_columns(media).with_format("arrow").iter(_ROWS_AT_ONCE)
        media_rows = (row for batch in stored for row in batch.to_pylist())
        rows = (row | more for row, more in zip(rows, media_rows, strict=True))
    yield from _table_rows(source, rows, unread, len(table), report)


def _table_rows(
    source: Source, rows: Iterable[dict[str, Any]], unread: dict[str, Any], total: int, report: Report
) -> Iterator[Row]:
    for number, fields in enumerate(rows, 1):
        report(number / total)
        yield Row(f"{source}, row", number, fields | unread, from_table=True)


def _columns(source: Source, schema: Any, text_field: str) -> tuple[list[str], dict[str, Any]]:
    """Return the columns to read, and a placeholder for each of the others, which may hold large values like images."""
    shapes = shapes_by_rank(text_field)
    if not any(set(shape) <= set(schema.names) for shape in shapes):
        raise UserError(f"{source} has no column {explain_missing_fields(schema.names, text_field)}")
    types = import_extra("pyarrow.types", source)

    def is_numeric(kind: Any) -> bool:
        per_token = "input_ids" in schema.names and hasattr(kind, "value_type")
        kind = kind.value_type if per_token else kind
        return types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)

    read = {text_field, *KNOWN_FIELDS, *PREFERENCE_FIELDS}
    if any(set(shape) <= set(schema.names) for shape in shapes if shape != (text_field,)):
        read |= MEDIA_FIELDS  # Chats with an image are refused, and those whose image is null are not.
    columns = [column.name for column in schema if column.name in read or is_numeric(column.type)]
    return columns, dict.fromkeys(set(schema.names) - set(columns), ...)
