"""Which files a source stands for, and which of them are named like training or test data."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from launcher.config.options import HUB_NAME
from launcher.config.recipe import SourceSpec
from launcher.data.readers import COMPRESSIONS, READERS, TEXT_FORMATS, format_of
from launcher.diagnostics import LauncherError, did_you_mean_path
from launcher.runs.folder import RunFolder
from launcher.storage.bucket import is_in_a_bucket, path_of
from launcher.storage.remote import File, RemoteFile, is_url, list_remote

TRAIN, HELD_OUT = ("train",), ("validation", "test")  # the splits that are taken unasked

# The reasons for which a file is passed over, where other modules must know them.
UNKNOWN_FORMAT = "not in a supported format"
LIKE_TEST_DATA = "named like test data; list it as DATA to train on it"

_ABOUT_THE_DATA = re.compile(
    r"readme|licen[cs]e|copying|notice|change(s|log)|contributing|citation|dataset_infos?", re.I
)
_SPLIT_WORDS = {
    "train": re.compile(r"train(ing)?(set)?"),
    "validation": re.compile(r"(val|valid|validation|dev|eval|evaluation)(set)?"),
    "test": re.compile(r"(test|testing|holdout|heldout)(set)?"),
}
# With no training split beside it, these leave no doubt. `dev/` and `test_api.md` may be a corpus.
_A_WHOLE_SPLIT = re.compile(r"(test|val|valid|validation|eval)([-_]?\d+(-of-\d+)?)?", re.IGNORECASE)
_LIKE_A_SPLIT = re.compile(r"train|test|val", re.IGNORECASE)
_SUFFIXES = ", ".join(f".{each}" for each in READERS)
_FORMATS = f"{_SUFFIXES}, the text ones also as {', '.join(COMPRESSIONS)}, and .idx or .ds"
# What lies beside a file of tokens, by the suffix of the file that stands for them all.
_COMPANIONS = {".idx": (".bin",), ".ds": (".ds.index", ".ds.metadata", ".ds.loss")}


@dataclass(frozen=True)
class Listing:
    files: tuple[File, ...] = ()
    passed_over: dict[File, str] = field(default_factory=dict)  # with the reason

    @property
    def holds_tokens(self) -> bool:
        return any(each.suffix in _COMPANIONS for each in self.files)

    def without(self, files: Iterable[File], reason: str) -> "Listing":
        dropped = dict.fromkeys(files, reason)
        return Listing(tuple(f for f in self.files if f not in dropped), self.passed_over | dropped)

    def only_split(self, root: Any, split: str) -> "Listing":
        """Keeps the files named after the split: `test.jsonl`, `test-01.csv`, `test/a.jsonl`."""
        named = re.compile(rf"(^|[/._-]){re.escape(split)}([/.-]|_?\d)")
        others = [f for f in self.files if not named.search(f.relative_to(root).as_posix())]
        return self.without(others, f"not of the split {split}")


def is_on_the_hub(name: str) -> bool:
    """Whether the name is a Hub dataset's. There, only a name that has an owner has a dot."""
    path = Path(name)
    in_a_folder = bool(path.parent.name) and os.path.exists(path.parent)
    is_a_file_name = format_of(path) in READERS or (path.suffix and "/" not in name)
    looks_local = os.path.lexists(path) or token_file_of(name) or in_a_folder or is_a_file_name
    return not looks_local and bool(HUB_NAME.fullmatch(name))


def has_splits(name: str) -> bool:
    if is_url(name):
        return not Path(name).suffix
    is_one_split = os.path.isfile(Path(name, "state.json"))  # as `save_to_disk` writes it
    return is_on_the_hub(name) or (os.path.isdir(name) and not is_one_split)


def list_files(
    spec: SourceSpec, outputs: Collection[Path], unasked: tuple[str, ...] = TRAIN
) -> Listing:
    """Returns a source's files, without those among `outputs`, the real paths that a run writes.

    `unasked` are the splits to take if `spec` names none: TRAIN or HELD_OUT.
    """
    name = token_file_of(spec.path) or spec.path
    path: Any = name.rstrip("/") if is_url(name) else Path(name).absolute()
    remote = _list_url(name) if is_url(name) else None
    if remote and not glob.has_magic(name) and remote[0].url.startswith(f"{path}/"):
        hidden = [f for f in remote if re.search(r"(^|/)(\.|__)", str(f.relative_to(path)))]
        folder: Listing | None = Listing(tuple(remote)).without(hidden, "hidden")
    else:
        folder = _list_folder(path, outputs) if os.path.isdir(path) else None
    if folder:
        listing = _data_of_a_folder(folder)
        has_named_splits = any(_LIKE_A_SPLIT.match(f.name) for f in listing.files)
        if spec.split and (of_the_split := listing.only_split(path, spec.split)).files:
            listing = of_the_split
        elif spec.split and (spec.split not in TRAIN or has_named_splits):
            message = f"no file in {name} is named after the split {spec.split}"
            raise LauncherError.of("no-data", message)
        else:
            listing = (to_train_on if unasked == TRAIN else _to_evaluate_on)(listing, path)
    elif os.path.exists(path):
        listing = Listing((path,))
    else:
        listing = _list_matches(name, outputs) if remote is None else Listing(tuple(remote))
        listing = _token_files_alone(listing)
        if unasked == TRAIN and len(listing.files) > 1:
            root = os.path.commonpath(
                [str(each).rpartition("/")[0] or "/" for each in listing.files]
            )
            listing = to_train_on(listing, root.replace(":/", "://", 1) if remote else root)
    if not listing.files:
        hint = did_you_mean_path(name) or f"check the path; the formats are {_FORMATS}"
        raise LauncherError.of("no-data", f"no data at {name}", hint=hint)
    for each in listing.files:
        if format_of(each) not in READERS and each.suffix not in _COMPANIONS:
            message = f"{each} is not in a supported format"
            raise LauncherError.of("bad-data", message, hint=f"use {_FORMATS}")
        if isinstance(each, Path) and not os.path.exists(each):
            raise LauncherError.of("bad-data", f"{each} is a link to nothing")
    return listing


def _list_folder(folder: Path, outputs: Collection[Path]) -> Listing:
    passed_over: dict[File, str] = {}
    found = sorted(_walk(folder, outputs, passed_over, seen={folder.resolve()}))
    return Listing(tuple(found), passed_over)


def _list_url(url: str) -> list[RemoteFile]:
    """Lists a file, a folder or a glob. Megatron's tools name a pair of files by their prefix."""
    try:
        with suppress(FileNotFoundError):
            return _without_runs(list_remote(url)) or list_remote(f"{url}.idx")
    except OSError as failure:
        raise LauncherError.of("bad-data", f"cannot list {url}: {failure}") from None
    return []


def _without_runs(files: list[RemoteFile]) -> list[RemoteFile]:
    """Leaves out what runs below the URL have written, such as their metrics.jsonl."""
    marks = (file.url.rpartition("/")[0] for file in files if file.name == "run.json")
    runs = {each: RunFolder(path_of(each)) for each in marks if is_in_a_bucket(each)}
    owns = cache(lambda run, name: runs[run].owns(name))

    def is_written(file: RemoteFile) -> bool:
        inside = (run for run in runs if file.url.startswith(f"{run}/"))
        return any(owns(run, file.relative_to(run).parts[0]) for run in inside)

    return [file for file in files if not is_written(file)]


def token_file_of(name: str) -> str | None:
    """Returns the `.idx` or `.ds` file that stands for this one, or for this prefix."""
    for suffix, companions in _COMPANIONS.items():
        for end in (suffix, *companions):
            if name.endswith(end) and (is_url(name) or os.path.isfile(name[: -len(end)] + suffix)):
                return name[: -len(end)] + suffix
    return f"{name}.idx" if not os.path.exists(name) and os.path.isfile(f"{name}.idx") else None


def companions_of(files: Iterable[File]) -> dict[str, File]:
    """Returns the files that belong to these `.idx` and `.ds` files, by their paths."""
    names = [str(f)[: -len(f.suffix)] + end for f in files for end in _COMPANIONS[f.suffix]]
    if not any(map(is_url, names)):
        return {name: Path(name) for name in names if os.path.isfile(name)}
    folders = {f"{name.rpartition('/')[0]}/*" for name in names}  # a request for each, not a file
    urls = names if names[0].startswith("http") else folders
    return {each.url: each for url in urls for each in _list_url(url)}


def _token_files_alone(listing: Listing) -> Listing:
    """Keeps only the token files, if there are any. Their text may lie beside them."""
    names = set(map(str, listing.files))
    others = [
        f
        for f in listing.files
        if f.suffix != ".ds" and not (f.suffix == ".idx" and f"{str(f)[:-4]}.bin" in names)
    ]
    if len(others) == len(listing.files):
        return listing
    tokens = sorted(set(listing.files) - set(others), key=str)
    own = {str(f)[: -len(f.suffix)] + end for f in tokens for end in _COMPANIONS[f.suffix]}
    passed_over = {f: "beside token files" for f in others if str(f) not in own}
    return Listing(tuple(tokens), listing.passed_over | passed_over)


def _data_of_a_folder(listing: Listing) -> Listing:
    if (tokens := _token_files_alone(listing)) is not listing:
        return tokens
    unknown = (f for f in listing.files if format_of(f) not in READERS)
    listing = listing.without(unknown, UNKNOWN_FORMAT)
    documents = [f for f in listing.files if _ABOUT_THE_DATA.fullmatch(f.name.partition(".")[0])]
    listing = listing.without(documents, "about the data")
    if any(format_of(f) not in TEXT_FORMATS for f in listing.files):
        markdown = [f for f in listing.files if format_of(f) == "md"]
        listing = listing.without(markdown, "about the data")
    return listing


def _list_matches(pattern: str, outputs: Collection[Path]) -> Listing:
    """Lists a glob's files. The user chose these, so only what a run wrote is passed over."""
    paths = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    files = tuple(path.absolute() for path in paths if not path.is_dir())
    written = [f for f in files if any(_is_written(each, outputs) for each in (f, *f.parents))]
    return Listing(files).without(written, "written by a run")


def _walk(
    folder: Path, outputs: Collection[Path], passed_over: dict[File, str], seen: set[Path]
) -> Iterator[Path]:
    try:  # links last, so that a file is known by its own name
        entries = sorted(folder.iterdir(), key=lambda path: (path.is_symlink(), path))
    except OSError as failure:
        raise LauncherError.of("bad-data", f"cannot read {folder}: {failure.strerror}") from None
    for path in entries:
        real = Path(os.path.realpath(path))
        if _is_written(path, outputs):
            passed_over[path] = "written by a run"
        elif path.name.startswith((".", "__")):
            passed_over[path] = "hidden"
        elif os.path.isdir(path) and real in seen:
            passed_over[path] = "a second way to the same folder"
        elif os.path.isdir(path):
            seen.add(real)
            yield from _walk(path, outputs, passed_over, seen)
        else:
            yield path


def _is_written(path: Path, outputs: Collection[Path]) -> bool:
    return Path(os.path.realpath(path)) in outputs or RunFolder(path.parent).owns(path.name)


def to_train_on(listing: Listing, root: Any) -> Listing:
    """Leaves out the files that are named like test data, unless there are no others."""
    held_out = _held_out_files(listing.files, root)
    if len(held_out) == len(listing.files):
        return listing
    return listing.without(list(held_out), LIKE_TEST_DATA)


def _to_evaluate_on(listing: Listing, root: Any) -> Listing:
    """Keeps a folder's validation split, or else its test split, if it has training data too."""
    held_out = _held_out_files(listing.files, root)
    if len(held_out) in (0, len(listing.files)):
        return listing
    wanted = "validation" if "validation" in held_out.values() else "test"
    others = [path for path in listing.files if held_out.get(path) != wanted]
    return listing.without(others, f"not of the split {wanted}")


def split_named_in(name: str) -> str | None:
    """Returns the split that a word of this name stands for, as in `sql_val` or `trainData`."""
    for split, pattern in _SPLIT_WORDS.items():
        if any(map(pattern.fullmatch, _words(name))):
            return split
    return None


def _held_out_files(files: Sequence[File], root: Any) -> dict[File, str]:
    """Returns the files that are named like validation or test data, each with its split.

    Documents are named in free words, such as `blood_test.txt` and `training-guide.txt`. So a text
    file needs a counterpart, such as `blood_train.txt`, and a Markdown file a split's very name.
    """
    parts = {path: path.relative_to(root).parts for path in files}
    splits = {path: _split_of(parts[path]) for path in files}
    stems = {_stem(parts[path]) for path in files if splits[path] in ("train", None)}
    has_a_train_split = "train" in splits.values()
    held_out = {}
    for path, split in splits.items():
        if split is None or split == "train":
            continue
        is_whole = any(_A_WHOLE_SPLIT.fullmatch(name.partition(".")[0]) for name in parts[path])
        has_a_counterpart = _stem(parts[path]) in stems and format_of(path) != "md"
        holds_rows = format_of(path) not in TEXT_FORMATS
        if is_whole or has_a_counterpart or (holds_rows and has_a_train_split):
            held_out[path] = split
    return held_out


def _split_of(parts: Sequence[str]) -> str | None:
    """Returns the split of a file, given the folders above it and its name.

    The outermost name decides, so `train/test_api.md` is training data. A name that says nothing
    else comes first, so `training_data/test.jsonl` is test data.
    """
    bare = [name for name in parts if not _stem([name.partition(".")[0]])]
    return next(filter(None, map(split_named_in, [*bare, *parts])), None)


def _stem(parts: Sequence[str]) -> tuple[str, ...]:
    """Returns the words of a path that its counterpart in another split would have too."""
    words = (word for name in parts for word in _words(name))
    return tuple(word for word in words if word != "of" and not split_named_in(word))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
