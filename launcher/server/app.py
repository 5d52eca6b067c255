"""The routes, and the token and limits that each request must pass first."""

import json
import secrets
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from itertools import takewhile
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Query, Request, Response, Security
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from launcher.config.check import check_file
from launcher.config.document import MAX_DEPTH
from launcher.config.profile import shipped_profiles
from launcher.config.recipe import Task
from launcher.diagnostics import Diagnostic, LauncherError, error
from launcher.libraries import __version__
from launcher.runs.files import page
from launcher.server import models
from launcher.server.admission import Admission
from launcher.server.jobs import JobStore, Worker

MAX_BODY_BYTES = 64 * 1024
TOO_LARGE = error("too-large", f"a request may hold {MAX_BODY_BYTES // 1024} KiB")
TOO_DEEP = error("too-deep", f"a request may be nested {MAX_DEPTH} levels deep")
OPEN_PATHS = ("/docs", "/openapi.json")

PAGE_ROWS, PAGE_BYTES = 10_000, 2**20

Offset = Annotated[int, Query(ge=0, le=2**53, description="The last answer's next_offset.")]
Body: Any = models.JobRequest

_STATUS_OF = {"no-job": 404, "wrong-state": 409, "queue-full": 429}
_REFUSALS = {
    400: "The body cannot be read.",
    401: "The bearer token is missing or wrong.",
    404: "There is no such job.",
    409: "The job is not in a state for this.",
    413: "The body is too large.",
    422: "The request is refused, with the command line's diagnostics.",
    429: "The queue is full.",
}


def build_app(store: JobStore, admission: Admission, token: str) -> FastAPI:
    @asynccontextmanager
    async def run_worker(_: FastAPI) -> AsyncIterator[None]:
        worker = Worker(store, admission)
        worker.start()
        yield
        worker.stop()

    app = FastAPI(title="fsdp-launcher", version=__version__, lifespan=run_worker, redoc_url=None)
    app.add_middleware(AuthMiddleware, token=token)
    for kind in (LauncherError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    for router in (_requests(store, admission), _jobs(store)):
        app.include_router(
            router,
            prefix="/api/v1",
            dependencies=[Security(HTTPBearer())],  # for OpenAPI only; the middleware checks
            responses=_refusals(401, 413, 422),
        )
    return app


class AuthMiddleware:
    """Refuses a request that lacks the bearer token, or whose body is too large."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = RequestBodyLimitMiddleware(app, MAX_BODY_BYTES), token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(token.encode(), self._token):
            hint = "send the header `Authorization: Bearer TOKEN`"
            found = error("unauthorized", "the bearer token is missing or wrong", hint=hint)
            response = _refusal(401, [found], {"WWW-Authenticate": "Bearer"})
            return await response(scope, receive, send)

        # starlette's limit catches a body of unknown length. This case it would answer in prose.
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return await _refusal(413, [TOO_LARGE])(scope, receive, send)
        return await self._app(scope, receive, send)


def _refusal(status: int, diagnostics: Iterable[Diagnostic], headers: Any = None) -> Response:
    body = json.dumps({"diagnostics": [found.to_json() for found in diagnostics]})
    return Response(body, status, headers, media_type="application/json")


def _sent_fields(body: BaseModel) -> dict[str, Any]:
    sent = {name: value for name, value in body if name in body.model_fields_set}
    level: list[Any] = [sent]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for values in inner for each in values if isinstance(each, dict | list)]
    if level:
        raise LauncherError(TOO_DEEP)
    return sent


def _refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {each: {"model": models.Refusal, "description": _REFUSALS[each]} for each in statuses}


def _refuse(_: Request, raised: Exception) -> Response:
    if isinstance(raised, LauncherError):
        return _refusal(_STATUS_OF.get(raised.diagnostics[0].code, 422), raised.diagnostics)
    if isinstance(raised.__cause__, RecursionError):  # too deep even for the parser
        return _refusal(422, [TOO_DEEP])
    if isinstance(raised, HTTPException):
        found = TOO_LARGE if raised.status_code == 413 else error("http", str(raised.detail))
        return _refusal(raised.status_code, [found], raised.headers)
    assert isinstance(raised, RequestValidationError)
    hint = "a body is one JSON object, sent with Content-Type: application/json"
    causes = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in raised.errors())
    return _refusal(422, [error("bad-request", cause, hint=hint) for cause in causes])


def _requests(store: JobStore, admission: Admission) -> APIRouter:
    router = APIRouter()

    def submit(task: Task, body: Any) -> dict[str, Any]:
        sent = _sent_fields(body)
        admitted = admission.admit(task, sent)
        job = store.add(task, sent, admitted.settings.to_json())
        findings = [found.to_json() for found in admitted.diagnostics]
        return {"job_id": job.job_id, "status": job.status, "diagnostics": findings}

    queues: dict[str, Any] = {"status_code": 202, "responses": _refusals(400, 429)}

    @router.post("/train/start", response_model=models.Accepted, **queues)
    def start_fine_tuning(body: Body) -> Any:
        return submit("train", body)

    @router.post("/train/pretrain", response_model=models.Accepted, **queues)
    def start_pretraining(body: Body) -> Any:
        return submit("pretrain", body)

    @router.post("/explain", response_model=models.Explanation, responses=_refusals(400))
    def explain(body: Body) -> Any:
        """Returns what a request would resolve to. Nothing is queued."""
        admitted = admission.admit("train", _sent_fields(body), complete=False)
        return {
            "settings": admitted.settings.to_json(),
            "recipe": admitted.recipe.to_json(),
            "diagnostics": [found.to_json() for found in admitted.diagnostics],
        }

    @router.get("/profiles", response_model=models.ProfileList)
    def list_profiles() -> Any:
        profiles = []
        for name, path in shipped_profiles().items():
            lines = path.read_text("utf-8").splitlines()[1:]  # the first names the schema
            comments = takewhile(lambda line: line.startswith("#"), lines)
            description = " ".join(line.removeprefix("# ") for line in comments)
            if settings := check_file(path)[0]:
                profiles.append({"name": name, "description": description, **settings.values()})
        return {"profiles": profiles}

    return router


def _jobs(store: JobStore) -> APIRouter:
    router = APIRouter(prefix="/jobs", responses=_refusals(404))

    @router.get("", response_model=models.JobList)
    def list_jobs(name: str | None = None, status: models.Status | None = None) -> Any:
        """Returns all jobs, or those of one name or status."""
        jobs = (job for job in store.all() if name in (None, job.name))
        return {"jobs": [store.view(job) for job in jobs if status in (None, job.status)]}

    @router.get("/{job_id}")
    def get_job(job_id: str) -> models.JobView:
        return store.view(store.get(job_id))

    @router.get("/{job_id}/metrics", response_model=models.Metrics)
    def get_metrics(job_id: str, offset: Offset = 0) -> Any:
        """Returns the rows of metrics.jsonl after the first `offset`."""
        rows, after = page(store.run_folder(store.get(job_id)).metrics_path, offset, PAGE_ROWS)
        return {"metrics": rows, "next_offset": after}

    @router.get("/{job_id}/logs", response_model=models.Log)
    def get_logs(job_id: str, offset: Offset = 0) -> Any:
        """Returns the launcher's output after its first `offset` bytes."""
        log, text = store.log(store.get(job_id)), b""
        if log.is_file() and offset < log.stat().st_size:
            with log.open("rb") as file:
                file.seek(offset)
                text = file.read(PAGE_BYTES) + file.readline()
        return {"text": text.decode(errors="replace"), "next_offset": offset + len(text)}

    @router.post("/{job_id}/cancel", status_code=202, responses=_refusals(409))
    def cancel_job(job_id: str) -> models.JobView:
        """Cancels a job. A running one stays `running` until it has saved a checkpoint."""
        return store.view(store.cancel(job_id))

    @router.post("/{job_id}/resume", status_code=202, responses=_refusals(409, 429))
    def resume_job(job_id: str) -> models.JobView:
        """Queues a cancelled or failed job again. It continues from its newest checkpoint."""
        return store.view(store.resume(job_id))

    return router
