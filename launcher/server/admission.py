"""From a request's body to a command line, through the one resolver and the server's limits."""

import glob
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.config.foreign import hint_for
from launcher.config.layers import Layer, canonical
from launcher.config.options import HUB_NAME, BadValue, Option, as_flags
from launcher.config.profile import AUTO, read_profile, shipped_profiles
from launcher.config.recipe import (
    OPTIONS_BY_ANY_NAME,
    RECIPE_BY_ANY_NAME,
    Recipe,
    Task,
    source_entries,
)
from launcher.config.recipe_rules import check_trainable, resolve_recipe
from launcher.config.resolve import Request, auto_layer, resolve_leniently
from launcher.config.settings import KEYS_BY_ANY_NAME, Settings
from launcher.config.topology import check_gpus
from launcher.diagnostics import Diagnostic, LauncherError, Source, error, has_errors, spelled

_DATA, _PROFILE = "training_data_dir", "profile"
_OF_TOKEN_FILES = (".idx", ".bin", ".ds", ".index", ".metadata", ".loss")


@dataclass(frozen=True)
class Admitted:
    settings: Settings
    recipe: Recipe
    diagnostics: list[Diagnostic]
    words: list[str]  # for `launcher train`


@dataclass(frozen=True)
class Admission:
    root: Path
    default_model: str | None
    max_processes: int
    gpus: int

    def admit(self, task: Task, body: Mapping[str, Any], *, complete: bool = True) -> Admitted:
        """Returns the resolved request. Only a `complete` one must name the data and the model."""
        found: list[Diagnostic] = []
        sent: dict[str, Any] = {}
        for name, value in body.items():
            try:
                key, value = self._field(name, value)
                if value is not None and spelled(sent.setdefault(key, value)) != spelled(value):
                    raise LauncherError.of("conflict", f"{key} is given twice, under two names")
            except LauncherError as refusal:
                found += refusal.diagnostics
        if self.default_model:
            sent.setdefault("model", self.default_model)
        if complete and not found:
            if _DATA not in sent:
                found.append(error("missing-key", f"data or {_DATA} is missing"))
            if "model" not in sent:
                found.append(error("missing-key", "model is missing"))

        data = sent.pop(_DATA, None)
        recipe = resolve_recipe(task, [_layer(sent | {"data": data}, RECIPE_BY_ANY_NAME)])
        settings = self._settings(sent, found)
        found += [*settings.diagnostics, *check_trainable(settings, recipe), *recipe.diagnostics]
        if not has_errors(found):
            found += self._check_limits(settings)
        if has_errors(found):
            raise LauncherError(*found)
        sources = {"data_sources": json.dumps(data)} if data else {}
        words = as_flags(sent | sources | {"safetensors_only": True})
        return Admitted(settings, recipe, found, words)

    def _field(self, name: str, value: Any) -> tuple[str, Any]:
        """Returns the field's own name and its value, with any path resolved inside the root."""
        if (key := canonical(name)) == "data" and value is not None:
            return _DATA, self._sources(key, name, value)
        option = None if key in (_DATA, _PROFILE) else _remote_option(name)
        key = option.name if option else key
        if value is None or (value == "" and key != _DATA):
            return key, None
        if key == "eval_data":
            return key, self._sources(key, name, value)
        _check_printable(name, value)
        if key == "model_revision" and ".." in spelled(value):
            raise LauncherError.of("bad-value", f"{name} is not a branch, a tag or a commit")
        if option and not option.is_path:
            return key, value
        if not (isinstance(value, str) and value):
            raise LauncherError.of("bad-value", f"{name} must be a path or a name")
        is_local = os.path.lexists(self.root / value)
        if key == _PROFILE and canonical(value) == AUTO and not is_local:
            return key, AUTO
        if key == _PROFILE and canonical(value) in shipped_profiles():
            return key, str(shipped_profiles()[canonical(value)])
        may_be_on_the_hub = option and option.means == "input or Hub name"
        if may_be_on_the_hub and not is_local and HUB_NAME.fullmatch(value):
            return key, value
        return key, str(self._inside_root(name, value))

    def _sources(self, key: str, name: str, value: Any) -> Any:
        """Returns the sources of data, each of whose paths must lie inside the root."""
        try:
            sources = RECIPE_BY_ANY_NAME[key].parse(value)
        except BadValue as bad:
            raise LauncherError.of("bad-value", f"{name}: {bad}", hint=bad.hint) from None
        entries = source_entries(sources)
        for each in entries:
            _check_printable(name, *each.values())
        inside = [each | {"path": str(self._inside_root(name, each["path"]))} for each in entries]
        return inside[0]["path"] if isinstance(sources, str) else inside

    def _inside_root(self, name: str, value: str) -> Path:
        """Returns the real path, if it and all in it lie in the root: a link could lead out."""
        path = Path(os.path.realpath(self.root / value))
        # Token files are read with those of the same name beside them.
        beside = (
            path.parent.glob(f"{glob.escape(path.name.partition('.')[0])}.*")
            if path.is_file()
            else ()
        )
        pending, seen = [path, *(each for each in beside if each.suffix in _OF_TOKEN_FILES)], set()
        while pending:
            real = Path(os.path.realpath(pending.pop()))
            if not real.is_relative_to(self.root):
                raise LauncherError.of("outside-root", f"{name}: {value} leads outside the root")
            if real not in seen and os.path.isdir(real):
                seen.add(real)
                pending += real.iterdir()
        if not os.path.lexists(path):
            hint = "a request takes no pattern; name a folder" if glob.has_magic(value) else None
            raise LauncherError.of("no-path", f"{name}: there is no {value} in the root", hint=hint)
        return path

    def _settings(self, sent: Mapping[str, Any], found: list[Diagnostic]) -> Settings:
        base = []
        try:
            if profile := sent.get(_PROFILE):
                base = [auto_layer() if profile == AUTO else read_profile(profile)]
        except LauncherError as refusal:
            found += refusal.diagnostics
        request = Request(base, typed=[_layer(sent, KEYS_BY_ANY_NAME)], gpus=self.gpus)
        return resolve_leniently(request)

    def _check_limits(self, settings: Settings) -> list[Diagnostic]:
        if settings.num_machines > 1:
            message = "a job runs on this machine alone, and the profile has several"
            return [error("not-allowed", message, settings.origin("num_machines"))]
        if (ranks := settings.num_processes) > self.max_processes:
            message = f"num_processes: {ranks} is past the limit of {self.max_processes}"
            return [error("too-many-processes", message, settings.origin("num_processes"))]
        return check_gpus(settings, self.gpus)


def _remote_option(name: str) -> Option:
    if (option := OPTIONS_BY_ANY_NAME.get(canonical(name))) is None:
        remote = (key for key, each in OPTIONS_BY_ANY_NAME.items() if each.remote)
        hint = hint_for(canonical(name), [_DATA, _PROFILE, *remote])
        raise LauncherError.of("unknown-key", f"{name} is not a field", hint=hint)
    if not option.remote:
        raise LauncherError.of("not-allowed", f"a request cannot set {name}")
    return option


def _layer(sent: Mapping[str, Any], known: Mapping[str, Any]) -> Layer:
    values = ((key, value, f"--{key}") for key, value in sent.items() if key in known)
    return Layer.of(Source.COMMAND_LINE, known, values)


def _check_printable(name: str, *values: Any) -> None:
    if not spelled(values).isprintable():
        raise LauncherError.of("bad-value", f"{name} holds a character that cannot be printed")
