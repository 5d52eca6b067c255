"""A plan, for people."""

from typing import Any

from launcher import terminal
from launcher.config.recipe_rules import BEYOND_SPLITTING
from launcher.config.topology import EMULATED_BF16, USE_FP16
from launcher.terminal import counted, size

_PARTS = ("params", "grads", "optim", "gathered", "activ", "loss")
_UNITS = ((3600, "h", 3600), (120, "min", 60), (1, "s", 1), (0, "ms", 1e-3))  # and from when


def show_plan(plan: dict[str, Any], usable_share: float) -> None:
    rows, say = plan["profiles"], terminal.out.print
    is_large = max(row["peak_bytes"] for row in rows.values()) >= 2**32
    unit, scale = ("GiB", 2**30) if is_large else ("MiB", 2**20)
    rank = "GPU" if plan["device"] == "cuda" else "CPU rank"
    say(f"{plan['parameters']:,} parameters. {unit} on each {rank}; parts peak at different times:")
    terminal.print_table(
        ("profile", *_PARTS, "peak", "sent", "fits"),
        [
            (name, *_of_a_rank(row, scale), "yes" if row["fits"] else "no")
            for name, row in rows.items()
        ],
    )
    say("\nThe whole job:")
    terminal.print_table(
        ("profile", "host memory", "disk", "largest batch", "steps", "tokens", "time"),
        [(name, *_of_the_job(row)) for name, row in rows.items()],
    )
    say("")
    for name, cause in plan["refused"].items():
        say(f"{name} is left out: {cause}")
    for name, row in rows.items():
        if gathered := row["gathered_checkpoint_bytes"]:
            say(f"{name} gathers {size(gathered)} on rank 0's CPU at each checkpoint")
    if any(row["emulates_bf16"] for row in rows.values()):
        say(f"The figures count that {EMULATED_BF16}; {USE_FP16}.")
    elif plan["device"] == "cuda" and plan["gpu_has_bf16"] is None:
        say(f"The GPUs are taken to have bf16. A T4 or V100 has not: for those, {USE_FP16}.")
    say(_assumptions(plan, rank, usable_share), end="\n\n")
    say(_verdict(plan))


def _of_a_rank(row: dict[str, Any], scale: int) -> list[str]:
    counts = (*row["memory_bytes"].values(), row["peak_bytes"], row["sent_bytes"])
    return [f"{count / scale:.{2 if 0 < count < scale else 1}f}" for count in counts]


def _of_the_job(row: dict[str, Any]) -> list[str]:
    steps, (fast, slow) = row["steps"], row["step_seconds"]
    time = f"{_span(steps * fast, steps * slow)}" if steps else f"{_span(fast, slow)} a step"
    return [
        size(row["host_peak_bytes"]),
        f"{size(row['disk_bytes'])} ({counted(row['checkpoints'], 'checkpoint')})",
        f"{row['largest_batch_size'] or 'none'}",
        f"{steps:,} of {row['global_batch_size']:,}" if steps else "",
        f"{row['tokens']:,}" if steps else "",
        time,
    ]


def _span(fast: float, slow: float) -> str:
    unit, seconds = next((unit, seconds) for least, unit, seconds in _UNITS if slow >= least)
    low, high = (f"{each / seconds:,.{0 if fast >= 10 * seconds else 1}f}" for each in (fast, slow))
    return f"{low} to {high} {unit}"


def _assumptions(plan: dict[str, Any], rank: str, usable_share: float) -> str:
    (poor, good), flops = plan["assumed"]["utilisation"], plan["assumed"]["flops"]
    host = plan["host_memory_bytes"]
    limits = size(plan["gpu_memory_bytes"]) + (f", and a machine of {size(host)}" if host else "")
    return (
        "These are estimates, which no GPU has confirmed yet.\n"
        f"A profile fits if a {rank} stays within {usable_share:.0%} of {limits}.\n"
        "The largest batch is traced for the recommended profile, and extrapolated for the rest.\n"
        "Host memory is that of each machine at the most, with offload and saves"
        + (".\n" if host else "; --host_memory holds it to a limit.\n")
        + f"The time assumes {poor:.0%} to {good:.0%} of {flops / 1e12:.3g} TFLOP/s a {rank} "
        "(--tflops) plus the traffic, and leaves out evaluations."
    )


def _verdict(plan: dict[str, Any]) -> str:
    if not (name := plan["recommended"]):
        return f"None of these fits. Try --profile auto, or {BEYOND_SPLITTING}."
    why = plan["profiles"][name]["choice"]
    why = why or "Of those that fit, it offloads, recomputes and sends the least"
    return f"Recommended: {name}. {why}.\n  {plan['command']}"
