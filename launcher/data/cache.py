"""A source's tokens on disk: made once, whole or not at all, and shared by all who lock it."""

import hashlib
import json
import zlib
from array import array
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import IO

import datasets
import numpy as np
from filelock import FileLock

from launcher import terminal
from launcher.config.options import declared
from launcher.config.recipe import TokenOptions
from launcher.data.corpus import IGNORED_LABEL, INDEX, TOKENS, Corpus
from launcher.data.findings import CAPPED, TAIL, UNLABELLED, Findings
from launcher.data.rows import Row
from launcher.data.samples import Tokenizing
from launcher.data.shapes import with_shapes
from launcher.data.sources import DataSource
from launcher.data.workers import encode_rows
from launcher.diagnostics import LauncherError
from launcher.runs.files import appearing_whole

# Raised whenever the same rows would give other tokens. Checkpoints note it.
TOKENS_VERSION = 3
_FINDINGS = "findings.json"


def cache_folder(cache_dir: str | None) -> Path:
    return Path(cache_dir or datasets.config.HF_DATASETS_CACHE, "fsdp-launcher")


def cache_key(source: DataSource, tokenizing: Tokenizing) -> str:
    tokenizer = tokenizing.tokenizer
    inputs = vars(tokenizing) | {
        "options": {key: getattr(tokenizing.options, key) for key in declared(TokenOptions)},
        "tokenizer": [
            tokenizer.backend_tokenizer.to_str(),
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
        ],
        "source": [TOKENS_VERSION, source.version()],
    }
    return hashlib.sha256(json.dumps(inputs, default=str).encode()).hexdigest()[:32]


def load_corpus(source: DataSource, tokenizing: Tokenizing, cache: Path) -> tuple[Corpus, Findings]:
    folder = cache.absolute() / cache_key(source, tokenizing)
    try:
        if not folder.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not folder.exists():
                    with appearing_whole(folder) as partial:
                        _write(source, tokenizing, partial)
    except OSError as failure:
        message = f"cannot write the token cache: {failure}"
        raise LauncherError.of("bad-cache", message, hint="pass another --cache_dir") from None
    try:
        return Corpus.open(folder), Findings.from_json(
            json.loads((folder / _FINDINGS).read_bytes())
        )
    except (OSError, ValueError, EOFError) as damage:
        message = f"the token cache in {folder} is damaged: {damage}"
        raise LauncherError.of("bad-cache", message, hint="delete that folder") from None


def _write(source: DataSource, tokenizing: Tokenizing, folder: Path) -> None:
    findings = Findings()
    rows = with_shapes(lambda: _capped(source, findings), tokenizing.options)
    with (
        (folder / TOKENS).open("wb") as file,
        terminal.progress(f"tokenizing {source.name}", source.extent) as show,
        closing(encode_rows(rows, tokenizing)) as batches,
    ):
        writer = _Writer(file, tokenizing.max_length)
        for batch in batches:
            for row, (ids, labels, seen) in batch:
                if labels is None:
                    writer.add_text(ids)
                elif not writer.add_row(ids, labels):
                    seen.add((UNLABELLED, ""))
                for kind, subject in seen:
                    findings.add(kind, subject, row.file, row.line)
            show(batch[-1][0].done)
    index = np.array(writer.index, dtype=np.uint32).reshape(-1, 3)
    if len(writer.left_over):
        findings.add(TAIL, "", source.name, 1, len(writer.left_over))
    if source.max_rows and len(index) > source.max_rows:  # a text can give many blocks
        index, findings.found[CAPPED, ""] = (
            index[: source.max_rows],
            [source.max_rows, source.name, 1],
        )
    np.save(folder / INDEX, index)
    (folder / _FINDINGS).write_text(json.dumps(findings.to_json()))


def _capped(source: DataSource, findings: Findings) -> Iterator[Row]:
    documents = 0
    for row in source.rows():
        if source.max_rows and (documents := documents + row.starts_document) > source.max_rows:
            findings.found[CAPPED, ""] = [source.max_rows, row.file, row.line]
            return
        yield row


class _Writer:
    def __init__(self, file: IO[bytes], block: int) -> None:
        self._file, self._block = file, block
        self.index = array("I")
        self.left_over = np.zeros(0, dtype=np.int32)

    def add_row(self, ids: np.ndarray, labels: np.ndarray) -> bool:
        """False if it has no label, and is left out."""
        trained = labels != IGNORED_LABEL
        if count := int(trained.sum()):
            other_labels = labels[trained & (labels != ids)]
            checksum = zlib.crc32(ids.tobytes() + trained.tobytes() + other_labels.tobytes())
            self._file.write(ids.tobytes() + labels.tobytes())
            self.index.extend([len(ids), count, checksum])
        return count > 0

    def add_text(self, ids: np.ndarray) -> None:
        ids = np.concatenate([self.left_over, ids])
        whole = len(ids) - len(ids) % self._block
        for block in ids[:whole].reshape(-1, self._block):
            labels = block.copy()
            labels[0] = IGNORED_LABEL
            self.add_row(block, labels)
        self.left_over = ids[whole:].copy()
