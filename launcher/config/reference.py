"""The reference: a profile's JSON Schema, the tables of options, and the diagnostic codes."""

from collections.abc import Iterable
from typing import Any

from launcher.config.options import Option
from launcher.config.profile import FOREIGN_KEYS
from launcher.config.recipe import RECIPE_KEYS
from launcher.config.settings import KEYS, PARALLELISM, SECTION_PREFIXES, TOP
from launcher.diagnostics import spelled

# What each diagnostic code means. A test compares this list with the codes in the source.
CODES = {
    "The command line and files": {
        "usage": "The command's flags or operands do not go together",
        "unknown-command": "There is no such command",
        "unknown-flag": "There is no such flag; the hint says what the name is here",
        "unknown-key": "A profile, a recipe or a request has a key that does not exist",
        "misplaced-key": "The key exists, in another section or file",
        "missing-key": "Something that is required is not given",
        "legacy-key": "An old name was read as the current one",
        "duplicate-key": "A file has a key twice",
        "bad-value": "A value is not one that its key takes",
        "unsupported": "It asks for something that does not run here",
        "missing-extra": "An optional package is not installed",
        "no-profile": "There is no such profile, or it cannot be known",
        "no-path": "A file or folder does not exist",
        "no-script": "There is no script at that path",
        "trainer-config": "The file is Trainer's fsdp_config, and not a profile",
        "unreadable": "A file cannot be opened",
        "unwritable": "A file cannot be written",
        "file-exists": "Writing would replace a file of yours",
        "encoding": "A file is not UTF-8",
        "empty": "A file holds no settings",
        "syntax": "A file is not valid YAML or JSON",
        "tab": "A file is indented with tabs",
        "stray-line": "A line is not `key: value`",
        "too-deep": "A file or a request is nested past the limit",
        "too-large": "A file or a request is past the size limit",
        "newer-format": "A later release wrote this file",
    },
    "Settings": {
        "conflict": "Two values contradict each other",
        "cannot-work": "Valid values cannot work together, or with this model or data",
        "no-effect": "A value changes nothing beside the others",
        "set-aside": "A later value overrides an earlier one, which no longer applies",
        "needs-fsdp2": "The setting does not exist on FSDP1 or without FSDP",
        "no-fsdp": "FSDP is off, and this needs it",
        "mesh-size": "The mesh does not multiply to the ranks",
        "uneven-groups": "The shard groups do not divide the ranks",
        "uneven-machines": "The ranks do not divide over the machines",
        "plain-hybrid": "A hybrid strategy has one group, or groups of one",
        "nothing-wrapped": "The wrap policy finds no unit in this model",
        "nothing-ignored": "fsdp_ignored_modules matches no module",
        "ranks-disagree": "A flag contradicts the ranks that are running",
        "ranks-differ": "Two ranks were given different values",
        "stock-differs": "Plain accelerate would run this profile otherwise",
        "not-what-runs": "The live model differs from the settings",
        "wrong-update": "The optimizer would not update the model as it would in one process",
        "not-reached": "The first step's loss does not depend on some trained parameters",
        "out-of-step": "The ranks do not run the same units or make the same calls",
        "saves-a-shard": "A script would write one rank's shards as if they were whole",
        "not-verified": "A setting shows only in a training pass, which has not been seen",
    },
    "Choosing, converting and migrating": {
        "auto": "What `--profile auto` chose",
        "back-off": "The choice with less memory that follows running out of it",
        "will-not-fit": "The job needs more memory than there is",
        "refused": "`compare` has a profile that cannot run",
        "not-convertible": "A key changes the training and cannot be carried over",
        "converted-differs": "A key is carried over with a small difference",
        "cannot-migrate": "The profile cannot be rewritten for FSDP2",
        "dropped": "A key has no meaning on FSDP2, and is removed",
        "comments": "The profile's comments have moved",
        "no-shard": "How NO_SHARD is written for FSDP2",
        "not-examined": "The doctor has replaced a setting that is for your model",
        "differs": "The doctor's model differs from the settings",
    },
    "Data": {
        "no-data": "There is no data at that name, or no such split",
        "bad-data": "A file cannot be read as data",
        "bad-row": "A row is broken, too long, or has a field that is not supported",
        "bad-cache": "The token cache cannot be written or read",
        "too-little-data": "There are not enough rows for a step or an evaluation",
        "preference-data": "The rows are for preference training",
        "chat-template": "The template cannot write a row",
        "no-chat-template": "The data holds chats, and the model has no template",
        "prompt-format": "How prompts were written",
        "files-read": "The files of a folder that are read",
        "files-passed-over": "Those that are not, and why",
        "unused-columns": "Columns with text that is not trained on",
        "not-rendered": "The template drops a field",
        "empty-reply": "An assistant's turn is empty",
        "rows-cut": "Rows are cut at the max_length that was given",
        "rows-skipped": "Rows have nothing to train on or are switched off, or lines are no rows",
        "rows-capped": "Rows are past a source's max_rows",
        "text-left-over": "Text does not fill a last block",
        "stop-in-text": "A turn's own text holds a stop token",
        "stop-not-written": "The template ends a reply with no stop token, so one is taught",
        "other-tokenizer": "Token files were written by another tokenizer than the model's",
        "tokenizer-unknown": "Token files name a tokenizer that cannot be loaded to compare",
        "no-end-token": "The documents of token files do not end in a special token",
        "data-wait": "The steps spend over a tenth of their time waiting for data",
        "mixture": "A source's share, and how often it repeats",
        "sources-overlap": "Two sources share rows",
        "trains-on-test": "Test data is among the training data",
    },
    "Models": {
        "not-causal": "The model lets a token see the tokens after it",
        "no-model": "There is no model or tokenizer at that name, or it cannot be loaded",
        "stale-model": "The run has trained on since it saved its model",
        "hub-unreachable": "The Hub gives no answer, or the offline cache lacks a file",
        "no-weights": "The model has no weights that may be loaded",
        "bad-weights": "The weights do not match the model, or are quantized",
        "weights-missing": "Some weights are not in the files; refused if text passes through them",
        "weights-unused": "`pretrain` leaves the model's weights aside",
        "loaded-whole": "A process must hold all the weights to load them",
        "vocabulary": "The embeddings grow",
        "modules-to-save": "Modules are trained whole beside the adapter",
        "unquantized": "What stays in 16 bits under QLoRA",
        "other-base": "The model beneath an adapter has changed",
        "no-adapter": "There is no adapter to merge",
        "no-source": "The source model is gone; `export` writes the trained one if it is whole",
        "not-the-result": "The run's result has no checkpoint to export",
        "untied": "Merging parts the head from the embeddings",
        "tensors-renamed": "Tensors are saved under other names than the source's",
        "unfaithful-model": "The written model failed its check against the source",
        "wrong-kernel": "The packed attention kernel differs from plain attention",
        "no-stop": "The model did not end its answer by itself",
    },
    "Run folders and checkpoints": {
        "bad-folder": "The folder cannot be used",
        "bad-run": "run.json is damaged",
        "folder-taken": "The folder holds something that the run would replace",
        "folder-in-use": "Another run is writing there",
        "lease-lost": "Another job has taken the folder over while this one stood still",
        "lease": "The run waits for the lease of a job that does not answer",
        "bucket-failed": "The bucket refuses a request, or has not answered for minutes",
        "tracker-failed": "A tracker fails or lags, and training goes on",
        "not-mounted": "The container would not see the run folder",
        "folder-not-shared": "A machine does not see the run folder",
        "no-run": "There is no run in the folder",
        "no-metrics": "There is nothing to plot",
        "no-checkpoint": "There is no checkpoint at that path",
        "damaged-checkpoint": "A checkpoint fails its checksums",
        "other-job": "The checkpoint is of another job, or leaves no step for a new value",
        "resume": "Where the run goes on from, and what has changed",
        "stage": "Where each source of a new stage goes on from",
        "branch": "Earlier or later work has moved to `branches/`",
        "model-moved": "The model's folder has moved since the checkpoint",
        "tokens-corrected": "This release makes other tokens of the same data",
        "epoch-restarted": "The rows have shifted, so the epoch starts again",
        "best-not-kept": "The best step has no checkpoint; refused if the result would change",
        "adapter-overrides": "An adapter needs config_overrides, which peft will not apply",
        "no-better": "No step beat the evaluation at the start",
        "disk-too-small": "The disk may not hold the checkpoints",
        "disk-full": "A write found no room",
        "save-failed": "A checkpoint or the model could not be written",
    },
    "Ranks and machines": {
        "no-gpu": "GPUs were asked for or granted, and none is visible",
        "too-few-gpus": "There are more ranks than GPUs",
        "idle-gpus": "There are more GPUs than ranks",
        "no-compiler": "A setting needs torch.compile, and a machine lacks Triton or a compiler",
        "no-interface": "No network interface leads to the other machines",
        "port-busy": "The port is taken",
        "machine-missing": "A machine did not arrive, or was turned away",
        "machine-silent": "A machine has stopped answering",
        "machine-lost": "A machine has gone",
        "machines-differ": "The machines hold different libraries, data or weights",
        "out-of-memory": "An allocation failed, or the system killed a CPU rank for memory",
        "not-finite": "A loss, a gradient norm or a weight is not finite",
        "steps-skipped": "Some updates were left out, since fp16 overflowed or for a spike",
        "too-many-skips": "`--skip_spikes` has left out many updates in a row",
        "rank-failed": "A rank raised an error, or exited with a status",
        "rank-killed": "A rank got SIGKILL",
        "rank-crashed": "A rank died of another signal",
        "rank-stalled": "A rank makes no progress",
        "rank-hung": "It made none for hang_timeout",
        "restart": "The ranks are started again",
        "killed": "The ranks did not stop within grace_period",
        "launcher-ended": "The launcher ended and left no cause",
    },
    "Scripts": {
        "nothing-prepared": "The script ended without preparing a model",
        "no-resume": "The script cannot be stopped and resumed",
        "not-restored": "A part of the script's state does not come back on a resume",
        "incomplete-checkpoint": "A checkpoint of Trainer's lacks files",
        "unsealed-checkpoint": "A checkpoint of Trainer's has no checksums",
        "batch-kept": "Accumulation has changed, to keep the global batch",
        "batch-changed": "The global batch is another than before",
        "batch-differs": "The global batch cannot be kept on these ranks",
        "batch-unknown": "The checkpoint does not tell its global batch",
    },
    "SLURM": {
        "resources": "What the batch script asks for",
        "allocation-differs": "The settings do not match the allocation",
        "no-gpus": "The job asks for no GPU",
        "no-time": "The time limit ends before any training",
        "little-time": "The time limit leaves little room before the warning",
        "secret": "A token or a password would be written into the batch script",
        "default-folder": "The job names no run folder, and could resume another job's run",
    },
    "The server": {
        "unauthorized": "The token is missing or wrong",
        "bad-request": "The body or a parameter cannot be read",
        "http": "There is no such route or method",
        "not-allowed": "A request cannot set this",
        "outside-root": "A path leads out of the root",
        "too-many-processes": "The job has more ranks than the server allows",
        "queue-full": "Too many jobs are waiting",
        "no-job": "There is no such job",
        "wrong-state": "The job is not in a state for this",
        "bad-job": "job.json is damaged",
        "root-in-use": "Another server has this root",
    },
}


def value_schema(option: Option) -> dict[str, Any]:
    """Returns a JSON Schema that admits the option's own type, its other spellings, or null."""
    own = {"enum": list(option.choices)} if option.choices else option.adapter.json_schema()
    words = {"true": True, "false": False}
    others = [
        int(word) if word.lstrip("-").isdigit() else words.get(word, word)
        for word in option.spellings
    ]
    forms = [own, {"enum": others}, {"type": "null"}] if others else [own, {"type": "null"}]
    if option.is_list or option.parser:
        forms.append({"type": "string"})
    return {"description": option.help, "anyOf": forms}


def profile_schema() -> dict[str, Any]:
    def section(name: str) -> dict[str, Any]:
        foreign = {
            key: {"description": "Only another back end reads this."}
            for key in FOREIGN_KEYS
            if name == (PARALLELISM if key.startswith(PARALLELISM) else TOP)
        }
        ours = {key: value_schema(each) for key, each in KEYS.items() if each.section == name}
        return {
            "type": ["object", "null"],
            "properties": ours | foreign,
            "additionalProperties": False,
        }

    top = section(TOP)
    top["properties"] |= {
        name: {"description": f"The {prefix}* settings.", **section(name)}
        for name, prefix in SECTION_PREFIXES.items()
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "An accelerate profile, as fsdp-launcher reads it",
        **top,
        "type": "object",
        "required": ["distributed_type"],
    }


def reference_page() -> str:
    parts = [
        "# Reference",
        "Generated by `make docs` from the declarations in `launcher/config/`. Every name is also "
        "a flag, with `-` or `_`. [Settings and precedence](settings.md) says how they combine.",
    ]
    titles = {TOP: "Top level of a profile", **{name: f"`{name}`" for name in SECTION_PREFIXES}}
    for section, title in [*titles.items(), (None, "Flags only")]:
        parts += [f"## {title}", _table(each for each in KEYS.values() if each.section == section)]
    parts += [
        "## Training options",
        "As flags, or in a `--recipe` file.",
        _table(RECIPE_KEYS.values()),
    ]
    return "\n\n".join(parts) + "\n"


def codes_page() -> str:
    parts = [
        "# Diagnostic codes",
        "Generated by `make docs` from `launcher/config/reference.py`. A message starts as in "
        "`error[bad-value]`. The code is also in each `--json` answer, and a failure's in "
        "`run.json`. Match on codes, since the words may change.",
    ]
    for title, codes in CODES.items():
        rows = (f"| `{code}` | {meaning} |" for code, meaning in codes.items())
        parts += [f"## {title}", "\n".join(["| Code | Meaning |", "|---|---|", *rows])]
    return "\n\n".join(parts) + "\n"


def _table(options: Iterable[Option]) -> str:
    lines = ["| Name | Default | Meaning |", "|---|---|---|"]
    for option in options:
        default = "" if option.default in (None, ()) else f"`{spelled(option.default)}`"
        meaning = option.help
        for label, names in (("One of", option.choices), ("Also called", option.aliases)):
            if names:
                meaning += f" {label} {', '.join(f'`{name}`' for name in names)}."
        lines.append(f"| `{option.name}` | {default} | {meaning} |")
    return "\n".join(lines)
