import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from cnf.data import memory
from cnf.data.reading import read_table
from cnf.data.writing import write_table
from cnf.errors import InputError


def test_the_limits_of_control_groups_and_their_parents_are_found(tmp_path):
    for name, content in {
        "proc/self/cgroup": "5:cpu:/other\n4:memory:/job\n0::/pod/box\n",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "100\n",
        "sys/fs/cgroup/memory/other/memory.limit_in_bytes": "1\n",
        "sys/fs/cgroup/pod/box/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "200\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert list(memory.cgroup_limits(tmp_path)) == [100, 200]
    assert list(memory.cgroup_limits(tmp_path / "elsewhere")) == []


def test_a_table_that_cannot_fit_is_refused_from_its_first_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 10**6)
    (tmp_path / "big.csv").write_text("x,y\n" + "1.5,2\n" * 3000 + '"never reached\n' * 20_000)
    pd.DataFrame({"x": np.zeros(10**5)}).to_parquet(tmp_path / "big.parquet")
    np.savez_compressed(tmp_path / "big.npz", np.zeros((10**5, 2)))
    for name in ("big.csv", "big.parquet", "big.npz"):
        with pytest.raises(InputError, match=f"{name} would need about .* use fewer"):
            read_table(tmp_path / name, bytes_per_cell=32)


def test_memory_does_not_grow_with_the_rows_that_pass_through(tmp_path, monkeypatch):
    monkeypatch.setattr("cnf.data.table._MOST_BYTES_IN_MEMORY", 1000)

    def peak(rows):
        (tmp_path / "in.csv").write_text("id,x\n" + "a-long-identifier,0.123456789\n" * rows)
        tracemalloc.start()
        try:
            parts = ([p.text(0), p.numbers(1)] for p in read_table(tmp_path / "in.csv").parts())
            write_table(tmp_path / "out.csv", ["id"], ["x"], parts, overwrite=True)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(24_000) - peak(4000) < 4 * 20_000  # half a number for each further row


def test_a_parquet_table_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("cnf.data.table._MOST_BYTES_IN_MEMORY", 1000)
    values = np.arange(50_000) / 8
    pd.DataFrame({"x": values}).to_parquet(tmp_path / "in.parquet", row_group_size=7000)
    before = pa.total_allocated_bytes()
    table = read_table(tmp_path / "in.parquet")
    assert pa.total_allocated_bytes() - before < values.nbytes / 10
    assert np.array_equal(table.numbers(0), values)
