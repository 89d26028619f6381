"""Writes a table so that a spreadsheet reads its names as text."""

import csv
import re
from os import PathLike
from pathlib import Path

import pandas as pd

from ..files import replacing

# Any other start can be a formula or a number. So can these words be a truth value or a date.
_MONTHS = "jan feb mar apr may jun jul aug sep sept oct nov dec january february march april june july"
_MONTHS += " august september october november december"
_READ_AS_TEXT = re.compile(
    rf"(?!(true|false)\s*$)(?!({_MONTHS.replace(' ', '|')})[\s./-]*\d[\d\s./-]*$)[^\W\d]", re.IGNORECASE
)


def write_csv(table: pd.DataFrame, path: str | PathLike[str]) -> None:
    """With its index. The byte order mark tells Excel the encoding."""
    cells = table.reset_index().map(_as_text)
    text = cells.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\r\n")
    with replacing(Path(path)) as file:
        file.write(text.encode("utf-8-sig"))


def _as_text(cell: object) -> object:
    if isinstance(cell, str) and not _READ_AS_TEXT.match(cell):
        return f"'{cell}"
    return cell
