"""Corpora in each of the three ways, in which every row can be told from every other."""

import json
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet


def megatron(prefix, documents, dtype="<u2"):
    """Written from the format's description. `test_token_files.py` also has datatrove write one."""
    lengths = np.array([len(each) for each in documents], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    code, count = {"<u2": 8, "<i4": 4}[dtype], len(documents)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, count + 1)
    Path(f"{prefix}.bin").write_bytes(np.concatenate(documents).astype(dtype).tobytes())
    index = (
        header + lengths.tobytes() + offsets.tobytes() + np.arange(count + 1, dtype="<i8").tobytes()
    )
    Path(f"{prefix}.idx").write_bytes(index)
    return Path(f"{prefix}.idx")


def token_files(folder, rows, length, shards=2, seed=0):
    folder.mkdir()
    tokens = np.random.default_rng(seed).integers(3, 259, (rows, length))
    tokens[:, -1] = 0
    for number, part in enumerate(np.array_split(tokens, shards)):
        megatron(folder / f"part-{number}", list(part))
    return folder


def pairs(tag, numbers):
    return [{"prompt": f"{tag}{n}?", "completion": " " + "yes " * (n % 5) + "."} for n in numbers]


def shards(folder, rows, count=3):
    """Rows in turn as JSONL, compressed JSONL and Parquet."""
    folder.mkdir()
    for number in range(count):
        own, path = rows[number::count], folder / f"part-{number}"
        lines = "".join(json.dumps(row) + "\n" for row in own).encode()
        if number % 3 == 2:
            pyarrow.parquet.write_table(pa.Table.from_pylist(own), f"{path}.parquet", 4)
        else:
            with pa.output_stream(f"{path}.jsonl" + ".zst" * (number % 3)) as file:
                file.write(lines)
    return folder


def rows_of_steps(data, steps, state=None):
    """Each step's rows as tuples of ids, and the state after it as a checkpoint would keep it."""
    state = {"step": 0, "tokens": 0} | (state or {})
    with data.order(state).steps_from(state, None) as found:
        for _, (step, after) in zip(range(steps), found, strict=False):
            state = json.loads(json.dumps(state | after | {"step": state["step"] + 1}))
            yield [tuple(ids.tolist()) for ids, _ in step.rows.read(step.numbers)], state


def small_windows():
    from launcher.data import stream, token_files

    stream._WINDOW_CHARACTERS, stream._LANES = 150, 2
    token_files._TOKENS_IN_A_RUN = 64
