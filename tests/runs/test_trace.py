"""`--trace`: where the traces go, and how their time is counted."""

import os
from functools import partial
from types import SimpleNamespace

import pytest
from processes import launcher
from torch.autograd import DeviceType

from launcher.distributed.profiling import seconds_by_part

BARE_LOOP = """
import sys, torch, accelerate
accelerator = accelerate.Accelerator()
model = torch.nn.Linear(4, 4)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
for step in range(int(sys.argv[1])):
    accelerator.backward(model(torch.ones(1, 4)).sum())
    optimizer.step()
accelerator.end_training()
"""


@pytest.mark.ranks
@pytest.mark.parametrize(("steps", "words"), [(3, "--trace needs 4"), (4, "where the time of")])
def test_a_loop_without_a_run_folder_gets_one_for_its_traces(tmp_path, steps, words):
    (script := tmp_path / "loop.py").write_text(BARE_LOOP)
    flags = ["--use_fsdp", "--device", "cpu", "--trace", "--fsdp_auto_wrap_policy", "NO_WRAP"]
    done = launcher("run", *flags, script, steps, before=partial(os.chdir, tmp_path)).ok()
    assert done.output.count(words) == 1
    (folder,) = tmp_path.glob("trace*")
    for name in ("trace.json", "logs/rank-1.trace.json"):
        assert "FSDP::all_gather" in (folder / name).read_text()


def event(name, start, end, device, thread=1):
    start, end = 3e6 * start, 3e6 * end  # three steps, in microseconds
    return SimpleNamespace(
        name=name,
        device_type=device,
        is_user_annotation=False,
        thread=thread,
        time_range=SimpleNamespace(start=start, end=end),
        cpu_time_total=end - start,
        self_cpu_time_total=end - start,
    )


@pytest.mark.parametrize(
    ("device", "product", "collective"),
    [
        (DeviceType.CUDA, "ampere_gemm", "ncclDevKernel_AllGather"),
        (DeviceType.CPU, "aten::mm", "gloo:all_reduce"),
    ],
)
def test_a_trace_counts_only_the_communication_that_nothing_hides(device, product, collective):
    events = [event("ProfilerStep*", 0, 1, DeviceType.CPU), event(product, 0.2, 0.8, device)]
    events += [event(collective, *times, device, thread=2) for times in [(0.1, 0.5), (0.4, 0.9)]]
    seconds = {part: each for part, each in seconds_by_part(events).items() if each}
    exposed = {"all-gather, reduce-scatter and all-reduce": 0.2, "Python, data and waiting": 0.2}
    assert seconds == pytest.approx({"matrix products": 0.6} | exposed)
