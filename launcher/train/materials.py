"""What a run reads from each machine's own disk, which one path does not make the same."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from launcher.parallel.verify import check_machines_agree, fingerprint
from launcher.train.preparation import PreparedRun


def check_materials_agree(run: PreparedRun) -> None:
    if run.placement.settings.num_machines > 1:
        check_machines_agree(run.placement.settings, _facts(run), _files(run))


def _facts(run: PreparedRun) -> dict[str, Any]:
    stored, tokenizer = run.blueprint.stored, run.tokenizer
    config = json.loads(stored.config.to_json_string(use_diff=False))
    vocabulary = json.loads(tokenizer.backend_tokenizer.to_str())
    facts = {
        "the tokenizer": fingerprint(json.dumps(vocabulary, sort_keys=True), tokenizer.eos_token),
        "the data's tokens": run.data.identity()["data"][:16],
        "the evaluation data's tokens": fingerprint(
            *(corpus.digest for corpus in run.data.evaluation.values())
        ),
        "the model's stop tokens": run.belongings.stop_ids,
        **{f"the config's {key}": str(value) for key, value in config.items() if key[0] != "_"},
    }
    if run.recipe.lora_rank or stored.adapter:
        facts["the version of peft"] = version("peft")
    adapter = stored.adapter.config if stored.adapter else {}
    return facts | {f"the adapter's {key}": str(value) for key, value in adapter.items()}


def _files(run: PreparedRun) -> dict[str, Path]:
    stored = run.blueprint.stored
    weights = {entry.file for entry in run.layout.files.entries.values()} if run.layout else set()
    weights |= {stored.adapter.weights_file} if stored.adapter else set()
    code = stored.folder.glob("*.py") if stored.folder and stored.trust_remote_code else ()
    return {f"the weights in {path.name}": path for path in weights} | {
        f"the code in {path.name}": path for path in code
    }
