"""The sources that a run trains and evaluates on: files, saved datasets, and Hub datasets."""

import hashlib
import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import datasets

from launcher.config.recipe import DataOptions, SourceSpec
from launcher.data import files
from launcher.data.files import HELD_OUT, TRAIN, Listing, has_splits, is_on_the_hub
from launcher.data.readers import READERS, format_of, read_dataset, read_file
from launcher.data.rows import ColumnSets, Row
from launcher.diagnostics import Diagnostic, LauncherError, did_you_mean_path, note, warning
from launcher.storage.remote import File, RemoteFile, is_url, list_remote, size_of
from launcher.terminal import counted, size

_MOST_SHARDS, _SMALL_BYTES, _FILES_IN_A_GROUP = 1024, 2**20, 256
_MOST_LONE_SHARDS = 8  # more are what a shell has made of a pattern
_NAMES_SHOWN = 12
_LIKE_A_TEST_SET = re.compile(r"(test|val|valid|validation|eval|dev)\b")
_SOURCE_OPTIONS = {
    "dataset_config_name": "a dataset on the Hub",
    "dataset_train_split": "a folder, or a dataset with splits",
    "dataset_test_split": "a folder, or a dataset with splits",
}


@dataclass(frozen=True)
class DataSource:
    name: str
    listing: Listing
    dataset: Any = None  # datasets' own, which is then read in place of the files
    max_rows: int | None = None
    split: str | None = None
    is_streamed: bool = False

    @property
    def files(self) -> tuple[File, ...]:
        return self.listing.files

    @cached_property
    def size(self) -> int:
        return sum(map(size_of, self.files))

    @property
    def extent(self) -> str:
        return size(self.size) if self.dataset is None else counted(len(self.dataset), "row")

    def shards(self) -> Iterator["DataSource"]:
        """Yields the parts that are cached one by one: as a rule, its files.

        Very many small files go in groups. Their names say where a group ends, so that a new file
        changes only its own.
        """
        if self.dataset is not None or self.max_rows:
            yield self
            return
        group: list[File] = []
        for file in self.files:
            group.append(file)
            is_small = len(self.files) > _MOST_SHARDS and size_of(file) < _SMALL_BYTES
            ends_a_group = zlib.crc32(file.name.encode(errors="replace")) % _FILES_IN_A_GROUP == 0
            if ends_a_group or not is_small or file is self.files[-1]:
                yield DataSource(self.name, Listing(tuple(group)))
                group = []

    def place(self) -> list[Any]:
        """Returns what stays the same when only the files' content changes."""
        last = self.files[-1] if self.files else self.name
        return [_real_name(last), self.max_rows, self.dataset is not None and self.split]

    def version(self, *, by_content: bool) -> list[Any]:
        """Returns what changes whenever the rows may have, even if size and mtime stay.

        Without `by_content` no file is read. The kernel sets a file's ctime at each write, and no
        program can set it back.
        """
        versions: list[Any] = []
        for file in self.files:
            if isinstance(file, RemoteFile):  # a server that tells no version is read each time
                facts: Any = [file.size, file.version or _digest(file)]
            elif by_content and file.is_file():
                facts = _digest(file)
            else:
                facts = (stat := file.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns
            versions.append([_real_name(file), facts])
        return [versions, self.dataset is not None and self.dataset._fingerprint]

    def has_rows_of(self, other: "DataSource") -> bool:
        if self.dataset is not None and other.dataset is not None:  # slices share their files
            are_slices = all("[" in (each.split or "") for each in (self, other))
            if are_slices or self.files != other.files:
                return self.dataset._fingerprint == other.dataset._fingerprint
        return not {*map(_file_identity, self.files)}.isdisjoint(map(_file_identity, other.files))

    def rows(self, trainable: ColumnSets) -> Iterator[Row]:
        if self.dataset is not None:
            yield from read_dataset(self.dataset, self.name)
            return
        before, total = 0, max(self.size, 1)
        for file, length in zip(self.files, map(size_of, self.files), strict=True):
            for row in read_file(file, trainable):
                yield row._replace(done=(before + row.done * length) / total)
            before += length


@dataclass(frozen=True)
class Selection:
    train: list[DataSource]
    held_out: dict[str, DataSource]  # by a short name, which a lone eval_data does without

    def remarks(self) -> Iterator[Diagnostic]:
        for source in [*self.train, *self.held_out.values()]:
            is_a_file = os.path.isfile(source.name) or [source.name] == [*map(str, source.files)]
            if source.dataset is None and not is_a_file:
                yield from _listing_remarks(source)
        for sources in (self.train, list(self.held_out.values())):
            if shared := _sharing_rows(sources):
                yield warning("sources-overlap", shared)
        for source in self.train:
            if any(source.has_rows_of(each) for each in self.held_out.values()):
                message = f"{source.name} is both trained and evaluated on"
                yield warning("trains-on-test", message, hint="--eval_fraction holds rows out")
        owners = {path: each for each in self.train if each.dataset is None for path in each.files}
        if len(owners) < 2:
            return
        for path, source in owners.items():
            inner = _within(source, path)
            names = [path.name] if inner == str(path) else inner.split("/")
            if any(_LIKE_A_TEST_SET.match(name.lower().replace("_", "-")) for name in names):
                hint = "give it as --eval_data to hold it out"
                yield warning("trains-on-test", f"{path} is part of the training data", hint=hint)


def select_sources(options: DataOptions, outputs: Iterable[Path]) -> Selection:
    """Finds all sources. `outputs` are the run's own folders, which may lie among its data."""
    written = {Path(os.path.realpath(path)) for path in outputs}
    specs, used = _each_token_file_once(options.sources()), set()

    def find(spec: SourceSpec, split_key: str, unasked: tuple[str, ...]) -> DataSource:
        for field, key in [("config", "dataset_config_name"), ("split", split_key)]:
            can_take = is_on_the_hub if field == "config" else has_splits
            if getattr(options, key) and not getattr(spec, field) and can_take(spec.path):
                spec = spec.model_copy(update={field: getattr(options, key)})
                used.add(key)
        streams = options.streaming if spec.streaming is None else spec.streaming
        return find_source(spec, unasked, written, streams=streams and unasked == TRAIN)

    train = [find(spec, "dataset_train_split", TRAIN) for spec in specs]
    train = train if options.weights() else _with_shards_together(train)
    tests: dict[str, SourceSpec] = {}
    if listed := options.eval_sources():
        names = short_names([each.path for each in listed]) if len(listed) > 1 else [""]
        tests = dict(zip(names, listed, strict=True))
    elif options.dataset_test_split:
        whole = {"split": None, "max_rows": None}
        named = zip(short_names([each.path for each in specs]), specs, strict=True)
        tests = {name: s.model_copy(update=whole) for name, s in named if has_splits(s.path)}
    held_out = {key: find(spec, "dataset_test_split", HELD_OUT) for key, spec in tests.items()}
    _refuse_idle_options(options, used)
    if options.holds_out and (shared := _sharing_rows(train)):
        message = f"{shared}, so that rows held out of one would be trained on in the other"
        raise LauncherError.of("cannot-work", message, hint="list it once, and use --data_weights")
    return Selection(_without_held_out_files(train, list(held_out.values())), held_out)


def _each_token_file_once(specs: list[SourceSpec]) -> list[SourceSpec]:
    """Drops what a shell's pattern has matched beside each `.idx` and `.ds` file."""
    if any(each.weight for each in specs):
        return specs
    paths = {each.path for each in specs}
    owners = (files.token_file_of(each.path) for each in specs)
    return [
        s for s, owner in zip(specs, owners, strict=True) if owner == s.path or owner not in paths
    ]


def _with_shards_together(sources: list[DataSource]) -> list[DataSource]:
    """Makes one source of streams, or of many token files, so that each row counts once."""
    are_streams = all(each.is_streamed for each in sources)
    are_shards = all(len(each.files) == 1 and each.listing.holds_tokens for each in sources)
    has_many = len(sources) > (_MOST_LONE_SHARDS if are_shards else 1)
    if not (has_many and (are_streams or are_shards)) or any(s.max_rows for s in sources):
        return sources
    together = dict.fromkeys(file for each in sources for file in each.files)
    passed_over = {f: why for each in sources for f, why in each.listing.passed_over.items()}
    name = f"{sources[0].name} and {len(sources) - 1:,} more"
    return [DataSource(name, Listing(tuple(together), passed_over), is_streamed=are_streams)]


def find_source(
    spec: SourceSpec,
    unasked: tuple[str, ...] = TRAIN,
    outputs: Collection[Path] = (),
    *,
    streams: bool = False,
) -> DataSource:
    """Finds a source's files, or loads its dataset. `unasked` are the splits to look for."""
    name, path = spec.path, Path(spec.path)
    for key in ("config", "revision"):
        if getattr(spec, key) and not is_on_the_hub(name):
            message = f"a {key} is for a dataset on the Hub, and {name} is local"
            raise LauncherError.of("cannot-work", message)
    if spec.split not in (None, *TRAIN) and not has_splits(name):
        message = f"{name} has no splits, so none is called {spec.split}"
        raise LauncherError.of("cannot-work", message)
    is_saved = any(os.path.isfile(path / each) for each in ("state.json", "dataset_dict.json"))
    if streams and is_on_the_hub(name):
        return DataSource(name, _files_on_the_hub(spec), None, spec.max_rows, spec.split, True)
    if is_saved or is_on_the_hub(name):
        dataset = _load(spec, unasked, is_saved=is_saved)
        paths = tuple(Path(each["filename"]) for each in dataset.cache_files)
        dataset = None if streams else dataset  # a saved one's files hold just its rows
        return DataSource(name, Listing(paths), dataset, spec.max_rows, spec.split, streams)
    listing = files.list_files(spec, outputs, unasked)
    is_streamed = streams and not listing.holds_tokens  # those are read in place either way
    return DataSource(name, listing, max_rows=spec.max_rows, is_streamed=is_streamed)


def _files_on_the_hub(spec: SourceSpec) -> Listing:
    """Returns the files of a split, at one commit, as datasets finds them by its card."""
    split = spec.split or TRAIN[0]
    try:
        builder = datasets.load_dataset_builder(spec.path, spec.config, revision=spec.revision)
        by_split = {str(name): urls for name, urls in builder.config.data_files.items()}
        # A listing of each folder is one request, where each file's size would be one too.
        folders = {url.rpartition("/")[0] for url in by_split.get(split, ())}
        listed = [each for folder in folders for each in list_remote(f"{folder}/*")]
    except Exception as failure:  # datasets and the Hub's client raise many kinds
        message = f"{spec.path} is not a file, a folder or a dataset that loads: {failure}"
        raise LauncherError.of("no-data", message, hint=did_you_mean_path(spec.path)) from None
    if split not in by_split:
        message = f"{spec.path} has no split {split} to stream, only {', '.join(by_split)}"
        raise LauncherError.of(
            "no-data", message, hint="name a whole one with --dataset_train_split"
        )
    by_url = {each.url: each for each in listed}
    if unread := [
        u for u in by_split[split] if u not in by_url or format_of(by_url[u]) not in READERS
    ]:
        message = f"{unread[0]} is not in a format that can be streamed"
        raise LauncherError.of("bad-data", message, hint="leave out --streaming")
    return Listing(tuple(by_url[url] for url in by_split[split]))


def short_names(paths: list[str]) -> list[str]:
    """Returns a name for each source's metrics. Those that would share one get their numbers."""
    names = [
        re.sub(r"\W+", "_", Path(path).name.partition(".")[0]).strip("_") or "data"
        for path in paths
    ]
    while len(counts := Counter(names)) < len(names):
        names = [name if counts[name] == 1 else f"{name}_{i}" for i, name in enumerate(names, 1)]
    return names


def _load(spec: SourceSpec, unasked: tuple[str, ...], *, is_saved: bool) -> Any:
    try:
        if is_saved:
            loaded = datasets.load_from_disk(spec.path)
        else:  # datasets also reads slices, such as train[:10%]
            loaded = datasets.load_dataset(
                spec.path, spec.config, split=spec.split, revision=spec.revision
            )
    except Exception as failure:  # datasets and the Hub's client raise many kinds
        message = f"{spec.path} is not a file, a folder or a dataset that loads: {failure}"
        raise LauncherError.of("no-data", message, hint=did_you_mean_path(spec.path)) from None
    if isinstance(loaded, datasets.Dataset):
        return loaded
    wanted = (spec.split,) if spec.split else unasked
    if split := next((name for name in wanted if name in loaded), None):
        return loaded[split]
    message = f"{spec.path} has no {' or '.join(wanted)} split, only {', '.join(loaded)}"
    flag = "--dataset_train_split" if unasked == TRAIN else "--dataset_test_split"
    raise LauncherError.of("no-data", message, hint=f"name one with {flag}")


def _digest(path: File) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    except OSError as failure:
        raise LauncherError.of(
            "bad-data", f"cannot read {path}: {failure.strerror or failure}"
        ) from None


def _real_name(file: File | str) -> str:
    return str(file.resolve() if isinstance(file, Path) else file)


def _file_identity(file: File) -> Any:
    return file.url if isinstance(file, RemoteFile) else ((stat := file.stat()).st_dev, stat.st_ino)


def _within(source: DataSource, file: File) -> str:
    """Returns a file's path from the source's folder, or its whole path if it lies elsewhere."""
    root = source.name if is_url(source.name) else str(Path(source.name).absolute())
    return str(file).removeprefix(f"{root.rstrip('/')}/")


def _sharing_rows(sources: list[DataSource]) -> str | None:
    readers: dict[Any, DataSource] = {}
    for source in sources:
        for other in (readers.setdefault(_file_identity(path), source) for path in source.files):
            if other is not source and source.has_rows_of(other):
                return f"{other.name} and {source.name} share rows"
    return None


def _refuse_idle_options(options: DataOptions, used: set[str]) -> None:
    for key, taker in _SOURCE_OPTIONS.items():
        is_all_of_it = (key, getattr(options, key)) == ("dataset_train_split", *TRAIN)
        if getattr(options, key) and key not in used and not is_all_of_it:
            message = f"{key} is for {taker}, and no source takes it"
            raise LauncherError.of("cannot-work", message, options.origin(key))


def _without_held_out_files(
    train: list[DataSource], held_out: list[DataSource]
) -> list[DataSource]:
    """Drops the held-out files, by whatever path, unless that would leave a source empty."""
    taken = {_file_identity(path) for source in held_out for path in source.files}
    kept = []
    for source in train:
        shared = [path for path in source.files if _file_identity(path) in taken]
        can_spare = source.dataset is None and len(shared) < len(source.files)
        for path, reason in source.listing.passed_over.items():
            exists = isinstance(path, RemoteFile) or path.exists()
            if reason == files.LIKE_TEST_DATA and exists and _file_identity(path) in taken:
                shared.append(path)
        if can_spare:
            source = replace(source, listing=source.listing.without(shared, "held out"))
        kept.append(source)
    return kept


def _listing_remarks(source: DataSource) -> Iterator[Diagnostic]:
    def names(paths: Iterable[File]) -> str:
        shown = [_within(source, each) for each in paths]
        more = len(shown) - _NAMES_SHOWN
        return ", ".join(shown[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")

    count = counted(len(source.files), "file")
    yield note("files-read", f"{source.name}: reading {count}: {names(source.files)}")
    by_reason = defaultdict(list)
    for path, reason in source.listing.passed_over.items():
        by_reason[reason].append(path)
    for reason, paths in by_reason.items():
        say = warning if reason == files.UNKNOWN_FORMAT else note
        yield say("files-passed-over", f"{source.name}: passing over {names(paths)} ({reason})")
