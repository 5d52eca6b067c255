"""The bodies of requests and answers."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, create_model

from launcher.config.recipe import RECIPE_KEYS
from launcher.config.reference import value_schema
from launcher.config.settings import KEYS

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]

_OWN_FIELDS = {
    "training_data_dir": "A folder or a file of data, inside the server's root.",
    "profile": "auto, a shipped profile's name, or a file inside the server's root.",
}
_FIELD_SCHEMAS = {
    name: {"description": text, "type": ["string", "null"]} for name, text in _OWN_FIELDS.items()
} | {name: value_schema(option) for name, option in (KEYS | RECIPE_KEYS).items() if option.remote}
_FIELDS: dict[str, Any] = {
    name: (Annotated[Any, WithJsonSchema(schema)], None) for name, schema in _FIELD_SCHEMAS.items()
}
_EXAMPLE: dict[str, Any] = {
    "training_data_dir": "data/training",
    "profile": "shard_grad_op",
    "epochs": 1,
}

# It only describes the fields. The resolver judges them, so that a client gets the command line's
# diagnostics, and a field that was not sent has no value at all.
JobRequest = create_model(
    "JobRequest",
    __config__=ConfigDict(
        extra="allow", json_schema_extra={"additionalProperties": False, "examples": [_EXAMPLE]}
    ),
    **_FIELDS,
)


class Finding(BaseModel):
    severity: Literal["error", "warning", "note"]
    code: str
    file: str | None
    line: int | None
    message: str
    hint: str | None


class Refusal(BaseModel):
    diagnostics: list[Finding]


class Value(BaseModel):
    value: Any
    source: str
    where: str


class Setting(Value):
    overrode: list[Value]


class Explanation(BaseModel):
    settings: dict[str, Setting]
    recipe: dict[str, Setting]
    diagnostics: list[Finding]


class Accepted(BaseModel):
    job_id: str
    status: Status
    diagnostics: list[Finding]


class Progress(BaseModel):
    step: int
    last_step: int | None
    loss: float | None
    eval_loss: float | None = Field(description="Of the latest evaluation.")


class JobView(BaseModel):
    job_id: str
    name: str = Field(description="Its run_name, or else its id.")
    task: Literal["train", "pretrain"]
    status: Status
    progress: Progress
    failure: str | None
    failure_code: str | None
    fault: str | None = Field(description="What cannot be read of its run folder.")
    settings: dict[str, Setting]
    observed: dict[str, Any] | None = Field(description="The sharding of the live model.")
    warnings: list[Finding] = Field(description="Those that the run has shown, in all its starts.")
    output_dir: str = Field(description="The run folder, relative to the server's root.")


class JobList(BaseModel):
    jobs: list[JobView]


class Metrics(BaseModel):
    metrics: list[dict[str, Any]]
    next_offset: int


class Log(BaseModel):
    text: str
    next_offset: int


class Profile(BaseModel):
    name: str
    description: str
    fsdp_version: int
    fsdp_sharding_strategy: str


class ProfileList(BaseModel):
    profiles: list[Profile]
