"""Checks of what is kept: a resumed run ends as the unbroken one, and an export is the model."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from launcher.distributed.utils import broadcast_object, is_rank0
from launcher.doctor.findings import Finding, failed, passed, skipped
from launcher.doctor.numbers import mean_loss, plain_model, relative_error
from launcher.doctor.patient import Patient
from launcher.model.export import export as export_model
from launcher.runs.checkpoints import Checkpoint
from launcher.runs.folder import RunFolder
from launcher.train.run import run_on_this_rank

_SAVED_STEP = 2
_REPORT = "try the other --fsdp_state_dict_type or another --output_dir, and please report this"


def checkpoint(patient: Patient) -> Finding:
    unbroken = _train(patient, "unbroken", save_steps=_SAVED_STEP)
    saved = Checkpoint.at(unbroken.checkpoints, _SAVED_STEP).path
    resumed = _train(patient, "resumed", resume=True, resume_from_checkpoint=str(saved))
    if not is_rank0():
        return skipped("the first rank judges")
    if resumed.metrics()[:_SAVED_STEP] != unbroken.metrics()[:_SAVED_STEP]:  # timings and all
        return failed("the resumed run trained its first steps again", _REPORT)
    start = _weights(Path(patient.specimen.run.recipe.model))
    error = relative_error(_weights(resumed.model) - start, _weights(unbroken.model) - start)
    outcome = f"{error:.1e} off the unbroken run's update" if error else "as the unbroken run"
    detail = f"resumed after step {_SAVED_STEP}, it ends {outcome}"
    if error > max(patient.tolerance, 0.01):  # AdamW magnifies a GPU's rounding
        return failed(detail, _REPORT, error=error)
    return passed(detail, error=error)


def export(patient: Patient) -> Finding:
    if not is_rank0():
        return skipped("the first rank judges")
    run, out = RunFolder(patient.folder / "unbroken"), patient.folder / "exported"
    export_model(run.path, out, merge=False, dtype_name=None, trust_remote_code=False)
    if not torch.equal(_weights(out), _weights(run.model)):
        return failed("the last checkpoint's export is not the run's model", _REPORT)
    (held_out,) = patient.specimen.run.data.evaluation.values()
    with torch.no_grad():
        loss = mean_loss(plain_model(out), held_out.read(np.arange(len(held_out)))).item()
    reported = run.latest_metrics()["eval_loss"]
    detail = f"plain transformers gives it a loss of {loss:.4f}, and the run {reported:.4f}"
    if not abs(loss - reported) <= patient.tolerance / 10 * reported:
        return failed(detail, _REPORT, loss=loss, eval_loss=reported)
    return passed(detail, loss=loss, eval_loss=reported)


def _train(patient: Patient, name: str, **options: Any) -> RunFolder:
    recipe = patient.specimen.run.recipe
    same_paths = broadcast_object({"model": recipe.model, "data": recipe.data})
    run = patient.specimen.run_with(output_dir=str(patient.folder / name), **same_paths, **options)
    if status := run_on_this_rank(run):
        raise SystemExit(status)  # it took a stop signal
    return run.folder


def _weights(folder: Path) -> torch.Tensor:
    return parameters_to_vector(plain_model(folder).parameters()).detach()
