"""The token and the limits of a request, checked before its fields are read."""

import json
import secrets
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from launcher.config.document import MAX_DEPTH
from launcher.diagnostics import Diagnostic, LauncherError, error

MAX_BODY_BYTES = 64 * 1024
TOO_LARGE = error("too-large", f"a request may hold {MAX_BODY_BYTES // 1024} KiB")
TOO_DEEP = error("too-deep", f"a request may be nested {MAX_DEPTH} levels deep")
OPEN_PATHS = ("/docs", "/openapi.json")


def refusal(status: int, diagnostics: Iterable[Diagnostic], headers: Any = None) -> Response:
    body = json.dumps({"diagnostics": [found.to_json() for found in diagnostics]})
    return Response(body, status, headers, media_type="application/json")


def sent_in(body: BaseModel) -> dict[str, Any]:
    sent = {name: value for name, value in body if name in body.model_fields_set}
    level: list[Any] = [sent]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for values in inner for each in values if isinstance(each, dict | list)]
    if level:
        raise LauncherError(TOO_DEEP)
    return sent


class Guard:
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
            return await refusal(401, [found], {"WWW-Authenticate": "Bearer"})(scope, receive, send)

        # starlette's limit catches a body of unknown length. This case it would answer in prose.
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return await refusal(413, [TOO_LARGE])(scope, receive, send)
        return await self._app(scope, receive, send)
