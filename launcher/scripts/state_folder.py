"""The folders that `accelerator.save_state` writes, and how `{checkpoint}` finds the newest.

Scripts list those folders' parent and take the last by name or by ctime. So all that we keep beside
them is in one hidden folder, whose own entries never change once the first checkpoint is there.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.diagnostics import LauncherError
from launcher.runs.checkpoints import MANIFEST, Checkpoint
from launcher.runs.files import sync, write_atomically
from launcher.runs.folder import HIDDEN_RUN, RunFolder
from launcher.storage import lease

PLACEHOLDER = "{checkpoint}"
OURS = HIDDEN_RUN.parent
FACTS = "save_state"  # the key of the manifest that marks such a folder


@dataclass(frozen=True)
class StateFolder(Checkpoint):
    """A checkpoint at a path that the script has chosen, where it may keep files of its own."""

    home: Path = Path()  # the folder that holds our hidden one

    @property
    def partial(self) -> Path:
        return self.home / OURS / "saving" / "partial" / self.path.name

    @property
    def complete(self) -> Path:
        """Where the finished files wait, while they move into a folder that exists already."""
        return self.home / OURS / "saving" / "complete" / self.path.name

    def facts(self) -> dict[str, Any]:
        """Returns what the manifest says of the save, or nothing if it cannot be read."""
        with suppress(OSError, ValueError):
            return self.manifest().get(FACTS, {})
        return {}

    def move_to(self, branch: Path) -> None:
        """Moves the checkpoint's own files into a folder of its name in `branch`."""
        for name in (*self.manifest()["files"], MANIFEST):
            if (self.path / name).exists():
                target = branch / self.path.name / name
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self.path / name, target)

    def begin(self) -> None:
        self.settle()
        shutil.rmtree(self.partial, ignore_errors=True)
        for folder in (self.partial, self.complete.parent, self.path.parent):
            folder.mkdir(parents=True, exist_ok=True)

    def publish(self) -> None:
        self.partial.rename(self.complete if self.path.exists() else self.path)
        sync(self.complete.parent)

    def settle(self) -> None:
        """Moves the waiting files in, the manifest last. It also ends a move that a kill cut."""
        if not self.complete.exists():
            return
        if (self.complete / MANIFEST).exists():
            files = Checkpoint(self.complete).manifest()["files"]
            earlier = self.manifest()["files"] if self.facts() else {}
            for outdated in earlier.keys() - files.keys():
                (self.path / outdated).unlink(missing_ok=True)
            for name in (*files, MANIFEST):
                if (self.complete / name).exists():
                    (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(self.complete / name, self.path / name)
                    sync((self.path / name).parent)
        shutil.rmtree(self.complete)


def folder_at(path: Path, arguments: Sequence[str]) -> StateFolder:
    """Returns the folder to save at `path`, with the home that its run has."""
    # The parent of the script's own output folder may be that of other jobs too.
    if path == Path.cwd() or path in _named_folders(arguments).values():
        return StateFolder(path, path)
    is_in_a_series = path.parent.name == "checkpoints"  # where accelerate expects nothing else
    return StateFolder(path, path.parent.parent if is_in_a_series else path.parent)


def settled(path: Path) -> StateFolder:
    """Returns the folder at `path`, after finishing any save that a kill has left complete."""
    for home in (path, path.parent, path.parent.parent):
        waiting = StateFolder(StateFolder(path, home).complete).facts().get("path")
        if waiting and (home / waiting) == path:
            with lease.in_turn(home / OURS, "settling"):  # every rank may be here
                StateFolder(path, home).settle()
    return StateFolder(path)


def run_folder(home: Path) -> RunFolder:
    return RunFolder(home / HIDDEN_RUN)


def saved_in(home: Path) -> list[StateFolder]:
    """Returns the run's folders that are still there, the newest first."""
    paths = [home / each for each in run_folder(home).record().saved_states]
    return [settled(path) for path in reversed(paths) if path.exists()]


def has_placeholder(arguments: Sequence[str]) -> bool:
    return any(map(_is_placeholder, arguments))


def with_checkpoint(arguments: Sequence[str], checkpoint: Path | None) -> list[str]:
    """Fills in `{checkpoint}`. If there is none, the word and the flag before it are left out."""
    words: list[str] = []
    for word in arguments:
        if not _is_placeholder(word):
            words.append(word)
        elif checkpoint:
            words.append(word.replace(PLACEHOLDER, str(checkpoint)))
        elif word == PLACEHOLDER and words and words[-1].startswith("-") and "=" not in words[-1]:
            words.pop()
    return words


def leave_directions(home: Path, script: str, arguments: Sequence[str]) -> None:
    """Notes how the next start finds `home`, since that must be known before the script runs.

    An argument that leads to it counts only under the same flag. Otherwise a script that is given
    an earlier run's folder as its model would be handed that run's checkpoint.
    """
    flags = [flag for flag, path in _named_folders(arguments).items() if path == home]
    write_atomically(run_folder(home).path / "named-by.json", json.dumps(flags))
    if has_placeholder(arguments) and not flags:
        pointer = _pointer(script, arguments)
        pointer.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(pointer, str(home))


def find_home(script: str, arguments: Sequence[str]) -> Path | None:
    """Returns the home of the run that this command continues, if there has been one."""
    homes = {*_named_homes(arguments)}
    if not homes and (pointer := _pointer(script, arguments)).exists():
        homes.add(Path(pointer.read_text(encoding="utf-8")))
    if len(homes) > 1:
        message = f"{PLACEHOLDER} could come from {' or '.join(sorted(map(str, homes)))}"
        raise LauncherError.of("no-resume", message, hint="name the checkpoint in its place")
    return next(iter(homes), None)


def _named_homes(arguments: Sequence[str]) -> Iterator[Path]:
    for flag, path in _named_folders(arguments).items():
        with suppress(OSError):
            if flag in json.loads((run_folder(path).path / "named-by.json").read_bytes()):
                yield path


def _named_folders(arguments: Sequence[str]) -> dict[str, Path]:
    """Maps each flag, and each operand's number, to its value as a path."""
    paths, flag, operands = {}, "", 0
    for word in with_checkpoint(arguments, None):
        name, equals, value = word.partition("=")
        if equals:
            flag = name
        elif word.startswith("-"):
            flag = word
            continue
        elif not flag:
            flag = str(operands := operands + 1)
        paths[flag.replace("-", "_")] = Path(os.path.realpath(value if equals else word))
        flag = ""
    return paths


def _pointer(script: str, arguments: Sequence[str]) -> Path:
    """Names the file in the working directory that holds the home of exactly this command."""
    digest = hashlib.sha256(json.dumps([script, *arguments]).encode()).hexdigest()[:16]
    return Path(OURS, "commands", digest)


def _is_placeholder(word: str) -> bool:
    return word == PLACEHOLDER or word.endswith(f"={PLACEHOLDER}")
