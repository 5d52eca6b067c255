"""The few lines that say what runs, and where each value came from."""

from collections.abc import Iterator

from rich.text import Text

from launcher.config.devices import EMULATED_BF16, USE_FP16
from launcher.config.settings import STRATEGY, Settings
from launcher.diagnostics import Source, spelled
from launcher.fsdp.observe import Observation
from launcher.fsdp.placement import Placement
from launcher.fsdp.verify import Verdict
from launcher.terminal import counted

# The headline shows these already.
_IMPLIED = {"use_fsdp", "distributed_type", "main_process_ip", "main_process_port", "machine_rank"}
_GO_WITHOUT_SAYING = (("num_machines", 1), ("max_restarts", 0))


def banner(placement: Placement, verdict: Verdict, *, is_second: bool = False) -> Text:
    settings, observed = placement.asked, verdict.observed
    engine = f"FSDP{observed.fsdp_version}" if observed.fsdp_version else "DDP"
    ranks = counted(settings.num_processes, "GPU" if placement.device == "cuda" else "CPU rank")
    lines = [
        f"mesh {observed.mesh}{_more_axes(observed)}, {counted(len(observed.units), 'unit')}, "
        f"{observed.parameter_share:.0%} of {observed.parameters:,} parameters on this rank",
        *_origins(settings),
        *(f"adapted: {each.reason}" for each in placement.adapted),
    ]
    if placement.emulates_bf16:
        lines.append(f"{EMULATED_BF16}; {USE_FP16}")
    if settings.num_processes == 1:
        lines.append("one rank shards nothing")
    if placement.device == "cpu" and settings.device == "auto":
        lines.append("no GPU was found, so the ranks run on the CPU, over gloo")
    if is_second:  # the trained model's banner says the rest
        engine, lines = f"second model: {engine}", lines[:1]
    return Text.assemble(
        (f"{engine} {observed.fsdp_sharding_strategy} on {ranks}: ", "bold"),
        _state(verdict),
        *(f"\n  {line}" for line in lines),
    )


def _more_axes(observed: Observation) -> str:
    rows = observed.context_split.ranks if observed.context_split else 1
    sizes = {"layers": observed.tensor_parallel_size, "rows": rows}
    return "".join(f", {what} split {size} ways" for what, size in sizes.items() if size > 1)


def _state(verdict: Verdict) -> tuple[str, str]:
    if verdict.differences:
        return "NOT as asked", "bold yellow"
    if verdict.pending:
        return f"{', '.join(verdict.pending)} is checked in the first forward pass", "bold"
    return "verified", "bold green"


def _origins(settings: Settings) -> Iterator[str]:
    for key, value in settings.values().items():
        switch = key.removesuffix("_depth")
        twin = key != switch and settings.origin(key) == settings.origin(switch) and value < 2
        idle = key.startswith("fsdp_") and key != STRATEGY and not settings.use_fsdp
        idle |= (key, value) in _GO_WITHOUT_SAYING and not settings.overrode(key)
        is_usual = key != STRATEGY and value == settings.declarations[key].default
        idle |= is_usual and settings.origin(key).source is Source.AUTO
        if settings.given(key) and not (key in _IMPLIED or twin or idle):
            overrode = "".join(
                f", overrode {spelled(entry.value)} from {entry.origin.where}"
                for entry in settings.overrode(key)
            )
            yield f"{key}: {spelled(value) or 'all'}  ({settings.where(key)}{overrode})"
