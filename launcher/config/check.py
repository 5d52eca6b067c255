"""Judging a file by itself, for any machine."""

from pathlib import Path

from launcher.config.document import Document, read_document
from launcher.config.layers import Layer
from launcher.config.profile import find_profile, profile_layer
from launcher.config.resolve import Request, resolve_leniently
from launcher.config.settings import KEYS_BY_ANY_NAME, Settings
from launcher.config.stock import stock_warnings
from launcher.config.trainer_arguments import is_trainer_config, read_fsdp_config
from launcher.diagnostics import Diagnostic, LauncherError, Source, has_errors, note


def check_file(name: str | Path) -> tuple[Settings | None, list[Diagnostic]]:
    """The settings, unless the file is refused, and everything there is to say about it."""
    try:
        document = read_document(find_profile(name), Source.PROFILE)
    except LauncherError as refusal:
        return None, list(refusal.diagnostics)
    return check_document(document)


def check_document(document: Document) -> tuple[Settings | None, list[Diagnostic]]:
    for_trainer = is_trainer_config(document)
    layer = _trainer_layer(document) if for_trainer else profile_layer(document)
    settings = resolve_leniently(Request(base=[layer]))
    diagnostics = list(settings.diagnostics)
    if has_errors(diagnostics):
        return None, diagnostics
    return settings, diagnostics + ([] if for_trainer else stock_warnings(document, settings))


def _trainer_layer(document: Document) -> Layer:
    recognised = note(
        "trainer-config",
        f"{document.top.name} is an fsdp_config for transformers' Trainer, and is checked as one",
        hint="give it to your script as fsdp_config, and start that with `launcher run`",
    )
    layer = Layer(Source.SCRIPT, KEYS_BY_ANY_NAME, diagnostics=[recognised, *document.diagnostics])
    read_fsdp_config(layer, document.items, document.top)
    return layer
