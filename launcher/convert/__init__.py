"""Converting an axolotl or TRL config into a profile and a recipe, with a verdict on each key."""

from dataclasses import dataclass, replace
from pathlib import Path

from launcher.config.document import read_document
from launcher.config.layers import canonical
from launcher.config.profile import profile_text, yaml_text
from launcher.config.recipe_rules import check_complete, check_trainable, resolve_recipe
from launcher.config.resolve import Request, resolve_leniently
from launcher.convert.axolotl import convert_axolotl
from launcher.convert.report import ConversionReport, ReportLine, Section
from launcher.convert.trl import convert_trl
from launcher.diagnostics import Diagnostic, LauncherError, Source, has_errors

_DIALECTS = {"base_model": convert_axolotl, "model_name_or_path": convert_trl}


@dataclass(frozen=True)
class Conversion:
    lines: list[ReportLine]
    diagnostics: list[Diagnostic]
    files: dict[Path, str]  # none, if anything is refused


def convert(path: Path, folder: Path) -> Conversion:
    """Returns the verdicts on the config at `path`, and the files to write into `folder`."""
    report = _read(path)
    files = {}
    for option, (text, origin) in report.files.items():
        file = folder / f"{option}.jinja"
        files[file] = text
        report.recipe.read(option, str(file.absolute()), origin)
    settings = resolve_leniently(Request(typed=[report.settings]))
    recipe = resolve_recipe("train", [report.recipe])
    found = [*settings.diagnostics, *recipe.diagnostics, *check_trainable(settings, recipe)]
    if not has_errors([*report.diagnostics, *found]):
        found += (replace(each, hint=None) for each in check_complete(recipe, ("model", "data")))
    refused = {place.line for each in found if each.severity == "error" for place in each.places}
    lines = [
        replace(line, verdict="refused") if line.line and line.line in refused else line
        for line in sorted(report.lines, key=lambda line: line.line or 10**9)
    ]
    if has_errors(diagnostics := [*report.diagnostics, *found]):
        return Conversion(lines, diagnostics, {})
    given = {
        key: "none" if value == () else value
        for key, value in recipe.values().items()
        if recipe.given(key) and value is not None
    }
    comment = f"Converted from {path.name!r} by `launcher convert`."
    files[folder / "profile.yaml"] = profile_text(settings, comment)
    files[folder / "recipe.yaml"] = yaml_text(given, comment)
    return Conversion(lines, diagnostics, files)


def _read(path: Path) -> ConversionReport:
    document = read_document(path, Source.RECIPE)
    names = set(map(canonical, document.items))
    dialect = next((each for key, each in _DIALECTS.items() if key in names), None)
    if dialect is None:
        message = f"{path} has neither axolotl's base_model nor TRL's model_name_or_path"
        hint = "an accelerate config is a profile already; `launcher check` reads it"
        raise LauncherError.of("not-convertible", message, hint=hint)
    report = ConversionReport(document.top, diagnostics=list(document.diagnostics))
    dialect(report, keys := Section(report, document.items))
    keys.judge_the_rest()
    report.assume("sharding changes no number", use_fsdp=True)
    return report
