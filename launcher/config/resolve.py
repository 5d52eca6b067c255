"""From layers to settings: fold each layer, merge them, arrange the ranks, apply the rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from launcher.config.folding import fold_all
from launcher.config.layers import Layer, Merge
from launcher.config.mesh import arrange_ranks
from launcher.config.rules import apply_rules
from launcher.config.settings import (
    KEYS_BY_ANY_NAME,
    SETTINGS,
    STRATEGY,
    WRAP_POLICY,
    Settings,
    Strategy,
)
from launcher.config.trainer_arguments import AUTO_WRAP
from launcher.diagnostics import LauncherError, Source, has_errors, spelled, warning


@dataclass(frozen=True)
class Request:
    """Everything that was asked for, unmerged, so that a script can still add its layer."""

    base: Sequence[Layer] = ()  # the environment, and a profile or a saved run
    script: Sequence[Layer] = ()
    typed: Sequence[Layer] = ()
    running: Layer = field(default_factory=lambda: Layer(Source.ENVIRONMENT, KEYS_BY_ANY_NAME))
    gpus: int | None = None  # on this machine; None judges the settings for any machine
    is_planned: bool = False  # only estimated, and not to be run

    @property
    def is_auto(self) -> bool:
        return any(layer.source is Source.AUTO for layer in self.base)

    def with_script(self, *layers: Layer) -> "Request":
        return replace(self, script=(*self.script, *layers))


def resolve(request: Request) -> Settings:
    settings = resolve_leniently(request)
    if has_errors(settings.diagnostics):
        raise LauncherError(*settings.diagnostics)
    return settings


def resolve_leniently(request: Request) -> Settings:
    """Settings whose diagnostics may hold errors. Such settings are only good for showing."""
    # Running ranks lie under the typed flags only to let a flag that agrees keep its origin.
    said = [*request.base, *request.script, request.running, *request.typed]
    merge = Merge(SETTINGS, fold_all(said))
    _hold_to_running_ranks(merge, request.running)
    if request.running.get("num_processes"):
        _warn_of_launcher_keys(merge)
    if not (request.is_auto or request.is_planned):
        _warn_of_idle_budgets(merge)
    _complete_defaults(merge)
    arrange_ranks(merge, request.gpus)
    apply_rules(merge)
    return merge.freeze(Settings)


def _hold_to_running_ranks(merge: Merge, running: Layer) -> None:
    for key, fact in running.entries.items():
        if merge[key] == "auto" or (key == "main_process_port" and merge[key] == 0):
            merge.force(key, fact.value, fact.origin)
        elif merge[key] != fact.value:
            merge.refuse(
                "ranks-disagree",
                f"{merge.origin(key).where} asks for {key}: {spelled(merge[key])}, but the "
                f"running ranks have {fact.value} ({fact.origin.where})",
                key,
                hint="leave the flag out, or change how the ranks are started",
            )


def _warn_of_launcher_keys(merge: Merge) -> None:
    """These are for the process that starts the ranks, and that was not ours."""
    keys = [key for key in ("grace_period", "join_timeout") if merge.given(key)]
    if merge["rdzv_backend"] != "static" and merge.origin("rdzv_backend").source is Source.PROFILE:
        keys.append("rdzv_backend")
    for key in keys:
        message = f"{key} has no effect: another launcher has started the ranks"
        hint = "give that launcher its own flag, or start the job with `launcher`"
        merge.report(warning("no-effect", message, merge.origin(key), hint=hint))


def _warn_of_idle_budgets(merge: Merge) -> None:
    for key in ("gpu_memory", "host_memory"):
        if merge[key]:
            message = f"{key} has no effect: a fixed profile runs as it is, and nothing caps it"
            hint = "pass --profile auto, or ask `launcher plan` whether this one fits"
            merge.report(warning("no-effect", message, merge.origin(key), hint=hint))


def _complete_defaults(merge: Merge) -> None:
    """The defaults that depend on other values."""
    if any(layer.source is Source.PROFILE for layer in merge.layers):
        merge.defaults |= {"fsdp_version": 1, WRAP_POLICY: "NO_WRAP"}
    if merge["fsdp_version"] == 1:
        merge.defaults |= {
            "fsdp_state_dict_type": "FULL_STATE_DICT",
            "fsdp_backward_prefetch": "NO_PREFETCH",
            "fsdp_backward_prefetch_depth": 0,
        }
    if merge[WRAP_POLICY] == "NO_WRAP" and merge.level(AUTO_WRAP) > merge.level(WRAP_POLICY):
        origin = merge.layers[merge.level(AUTO_WRAP)].entries[AUTO_WRAP].origin
        merge.force(WRAP_POLICY, "TRANSFORMER_BASED_WRAP", origin)
    if not merge["use_fsdp"]:
        merge.force(STRATEGY, Strategy.NO_SHARD, merge.origin("use_fsdp"))
