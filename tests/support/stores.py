"""Searches a store or a release."""

import pyarrow.parquet as pq


def text_in(folder, names="*"):
    """Of every file, with Parquet unpacked."""
    files = (file for file in folder.rglob(names) if file.is_file())
    return " ".join(
        str(pq.ParquetFile(f).read().to_pylist())
        if f.suffix == ".parquet"
        else f.read_text(errors="replace")
        for f in files
    )
