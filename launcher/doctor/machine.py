"""Checks of what the machines have: libraries, devices, interfaces and shared memory."""

import os
import platform
import shutil
import socket
from collections import Counter
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
from packaging.requirements import Requirement

from launcher.config.topology import EMULATED_BF16, USE_FP16, count_gpus_without_torch
from launcher.distributed.utils import all_gather_object
from launcher.doctor.findings import Finding, failed, passed, skipped
from launcher.doctor.patient import Patient
from launcher.terminal import counted, size
from launcher.train.setup import check_compiler
from launcher.versions import library_versions

T = TypeVar("T")

_SHARED_MEMORY = Path("/dev/shm")
_LEAST_SHARED = 2**30  # for NCCL's buffers; a container has 64 MiB unless it asks
_MOST_TAKEN = 0.1  # of a GPU, before we allocate anything; our own context takes less


def versions(patient: Patient) -> Finding:
    mine = library_versions() | {"python": platform.python_version()}
    if patient.device == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        mine |= {"cuda": str(torch.version.cuda), "nccl": nccl}
    first, *others = machines = _of_each_machine(patient, mine)
    for number, theirs in enumerate(others, start=1):
        for name in (name for name in first if theirs.get(name) != first[name]):
            detail = f"{name} is {first[name]} on machine 0 and {theirs.get(name)} on {number}"
            return failed(detail, "install the same on every machine", machines=machines)
    declared = (
        line for each in distributions(name="fsdp-launcher") for line in each.requires or ()
    )
    for needed in map(Requirement, declared):
        if needed.name in first and not needed.specifier.contains(first[needed.name], True):
            detail = f"{needed.name} {first[needed.name]} is not supported"
            return failed(detail, f"pip install '{needed}'", machines=machines)
    return passed(", ".join(" ".join(each) for each in first.items()), machines=machines)


def devices(patient: Patient) -> Finding:
    ranks = all_gather_object(_gpu() if patient.device == "cuda" else _cpu())
    for rank, each in enumerate(ranks):
        if problem := _wrong_with(each, ranks[:rank], patient):
            return failed(f"{patient.name_of(rank)} {problem[0]}", problem[1], ranks=ranks)
    kinds = Counter(f"{each['name']} with {size(each['memory_bytes'])}" for each in ranks)
    return passed("; ".join(f"{counted(n, 'rank')} on {k}" for k, n in kinds.items()), ranks=ranks)


def precision(patient: Patient) -> Finding:
    if patient.device == "cpu":
        return skipped("only a GPU can lack it unnoticed; `sharding` says what CPU ranks use")
    emulating = all_gather_object(patient.specimen.run.placement.emulates_bf16)
    if any(emulating):
        return failed(f"on {patient.name_of(emulating.index(True))}, {EMULATED_BF16}", USE_FP16)
    return passed(f"every GPU computes in {patient.settings.compute_dtype} natively")


def compiler(patient: Patient) -> Finding:
    if patient.settings.dynamo_backend != "inductor":
        return skipped("these settings compile nothing with inductor")
    check_compiler(patient.specimen.run.blueprint)
    return passed("inductor compiles and runs a kernel on every rank")


def interfaces(patient: Patient) -> Finding:
    machines = _of_each_machine(patient, _network())
    if len(machines) == 1:
        up = machines[0]["interfaces"]
        if not any(address.startswith("127.") for each in up.values() for address in each["ipv4"]):
            return failed("loopback is down", "run `ip link set lo up`", machines=machines)
        return passed(f"one machine, with {', '.join(up)}", machines=machines)
    if not all(each["used"] in each["interfaces"] for each in machines):
        return skipped("the interface that gloo uses is unknown", machines=machines)
    used = [each["interfaces"].get(each["used"], {}) for each in machines]
    detail = "; ".join(
        f"{each['host']} uses {each['used']} (MTU {interface.get('mtu')})"
        for each, interface in zip(machines, used, strict=True)
    )
    if len({interface.get("mtu") for interface in used}) > 1:
        fix = (
            "large packets can vanish: give them one MTU, or choose others with GLOO_SOCKET_IFNAME"
        )
        return failed(detail, fix, machines=machines)
    return passed(detail, machines=machines)


def shared_memory(patient: Patient) -> Finding:
    has_it = _SHARED_MEMORY.is_dir()
    free = _of_each_machine(patient, shutil.disk_usage(_SHARED_MEMORY).free if has_it else 0)
    detail = f"{size(min(free))} free in {_SHARED_MEMORY}"
    if patient.device == "cpu" or patient.settings.ranks_per_machine == 1:
        return skipped(f"only GPUs that share a machine need it; {detail}", free_bytes=free)
    if min(free) < _LEAST_SHARED:
        fix = "start the container with --shm-size 8g, or mount a memory-backed emptyDir there"
        return failed(f"machine {free.index(min(free))} has {detail}", fix, free_bytes=free)
    return passed(detail, free_bytes=free)


def _of_each_machine(patient: Patient, mine: T) -> list[T]:
    return all_gather_object(mine)[:: patient.settings.ranks_per_machine]


def _gpu() -> dict[str, Any]:
    gpu, (free, total) = torch.cuda.get_device_properties(), torch.cuda.mem_get_info()
    return {"name": gpu.name, "uuid": str(gpu.uuid), "memory_bytes": total, "free_bytes": free}


def _cpu() -> dict[str, Any]:
    return {
        "name": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "memory_bytes": psutil.virtual_memory().total,
        "threads": torch.get_num_threads(),
        "unused_gpus": count_gpus_without_torch(),
    }


def _wrong_with(
    device: dict[str, Any], earlier: list[dict[str, Any]], patient: Patient
) -> tuple[str, str] | None:
    if device.get("unused_gpus") and patient.settings.device == "auto":
        fix = "install a build of torch that suits the driver, or pass --device cpu"
        return "runs on the CPU, because torch sees none of nvidia-smi's GPUs", fix
    if "uuid" not in device:
        return None
    if device["uuid"] in (uuids := [each["uuid"] for each in earlier]):
        fix = "check CUDA_VISIBLE_DEVICES, --gpu_ids and the scheduler's binding"
        return f"has the same GPU as rank {uuids.index(device['uuid'])}", fix
    taken = device["memory_bytes"] - device["free_bytes"]
    if taken > max(_MOST_TAKEN * device["memory_bytes"], 2**31):
        return f"finds {size(taken)} of its GPU in use", "end the process that nvidia-smi shows"
    return None


def _network() -> dict[str, Any]:
    addresses = psutil.net_if_addrs()
    up = {
        name: {
            "ipv4": [a.address for a in addresses.get(name, ()) if a.family == socket.AF_INET],
            "mtu": state.mtu,
            "megabits": state.speed,
        }
        for name, state in psutil.net_if_stats().items()
        if state.isup
    }
    return {
        "host": socket.gethostname(),
        "used": os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0],
        "interfaces": up,
        "infiniband": sorted(path.name for path in Path("/sys/class/infiniband").glob("*")),
        "variables": {k: v for k, v in os.environ.items() if k.startswith(("NCCL_", "GLOO_"))},
    }
