"""The layer of `--profile auto`, just above the defaults. `planning` adds the choices to it."""

from collections.abc import Mapping
from dataclasses import replace

from launcher.config.layers import Layer
from launcher.config.options import Entry, Options
from launcher.config.profile import read_profile, shipped_profiles
from launcher.config.resolve import Request
from launcher.config.settings import KEYS_BY_ANY_NAME, RESHARD, STRATEGY
from launcher.diagnostics import Origin, Source


def because(reason: str) -> Origin:
    return Origin(Source.AUTO, f"auto: {reason}")


def auto_layer() -> Layer:
    """Before anything is chosen."""
    start = read_profile(shipped_profiles()["full_shard"]).entries
    entries = {key: Entry(each.value, because("as in full_shard")) for key, each in start.items()}
    del entries["num_processes"]  # it is the default
    return Layer(Source.AUTO, KEYS_BY_ANY_NAME, entries)


def with_choices(request: Request, chosen: Mapping[str, Entry]) -> Request:
    layer = request.base[0].copy()
    if STRATEGY in chosen:
        layer.entries.pop(RESHARD, None)
    layer.entries |= chosen
    return replace(request, base=[layer, *request.base[1:]])


def is_the_users(options: Options, key: str) -> bool:
    return options.origin(key).source not in (Source.DEFAULT, Source.AUTO)
