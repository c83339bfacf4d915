"""Compares a wide Parquet export with the imported CSV file, as pandas reads them.

Usage: check_export.py CSV_PATH PARQUET_PATH

Also writes the first 50 rows to PARQUET_PATH.zstd and PARQUET_PATH.gzip, for the caller to import.
"""

import os
import sys

import pandas as pd

csv_path, parquet_path = sys.argv[1:]
original = pd.read_csv(csv_path, float_precision="round_trip")
time_columns = [name for name in original.columns if name.lower() in ("date", "time", "timestamp")]
times = pd.to_datetime(original[time_columns].agg(" ".join, axis=1), utc=True)
expected = (
    original.drop(columns=time_columns).astype(float).set_index(pd.Index(times.dt.as_unit("ms"), name="time"))
)

exported = pd.read_parquet(parquet_path).set_index("time")
exported.columns = [name.split("/")[2] for name in exported.columns]
pd.testing.assert_frame_equal(exported, expected.sort_index(), check_exact=True, check_like=True)
for compression in ["zstd", "gzip"]:
    exported.head(50).to_parquet(f"{parquet_path}.{compression}", compression=compression)
print("all checks passed", flush=True)
# PyArrow's threads sometimes abort the interpreter as it shuts down.
os._exit(0)
