"""How the time and memory of reading a table grow with its rows.

python benchmarks/table_size.py [--rows 100000 1000000 10000000]
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from fedsim.data.load import prepare
from fedsim.data.settings import DataSettings

PIECE = 100_000


def pieces(rows: int) -> Iterator[pa.Table]:
    """An id, six numbers of which one has gaps, two categories, 100 clients and a label."""
    random = np.random.default_rng(0)
    for start in range(0, rows, PIECE):
        count = min(PIECE, rows - start)
        columns = {"id": start + np.arange(count)}
        columns |= {f"x{index}": random.normal(size=count).round(4) for index in range(5)}
        columns["lab"] = pa.array(random.normal(size=count).round(2), mask=random.random(count) < 0.1)
        columns["sex"] = random.choice(["f", "m"], count)
        columns["ward"] = random.choice(["east", "west", "north", "south"], count)
        columns["site"] = random.choice([f"site {index}" for index in range(100)], count)
        columns["sick"] = random.choice(["no", "yes"], count)
        yield pa.table(columns)


def write(path: Path, rows: int) -> None:
    writer = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter
    with writer(str(path), next(pieces(1)).schema) as file:
        for piece in pieces(rows):
            file.write_table(piece)


def measure(path: Path) -> tuple[float, float]:
    """Seconds until the data set is ready to train on, and the process's peak memory in GB."""
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        prepare(DataSettings(dataset=str(path), label="sick", client_column="site"), Path(scratch))
        seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000, 10_000_000])
    sizes = parser.parse_args().rows
    print("| Format | Rows | File, MB | Seconds | Microseconds a row | Peak memory, GB |")
    print("|---|---|---|---|---|---|")
    for suffix in (".csv", ".parquet"):
        for rows in sizes:
            # A new process each time, so that the peak is this table's.
            fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with tempfile.TemporaryDirectory() as folder, fresh:
                path = Path(folder, "table" + suffix)
                write(path, rows)
                seconds, memory = fresh.submit(measure, path).result()
                megabytes = path.stat().st_size / 1e6
            figures = f"{megabytes:,.0f} | {seconds:.1f} | {1e6 * seconds / rows:.1f} | {memory:.2f}"
            print(f"| {suffix[1:]} | {rows:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
