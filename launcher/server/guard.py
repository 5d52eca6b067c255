"""The token and the size limit, checked before a request's body is read."""

import json
import secrets
from collections.abc import Iterable
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from launcher.diagnostics import Diagnostic, error

MAX_BODY_BYTES = 64 * 1024
OPEN_PATHS = ("/docs", "/openapi.json")


def refusal(status: int, diagnostics: Iterable[Diagnostic], headers: Any = None) -> Response:
    body = json.dumps({"diagnostics": [found.to_json() for found in diagnostics]})
    return Response(body, status, headers, media_type="application/json")


class Guard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(token.encode(), self._token):
            hint = "send the header `Authorization: Bearer TOKEN`"
            found = error("unauthorized", "the bearer token is missing or wrong", hint=hint)
            return await refusal(401, [found], {"WWW-Authenticate": "Bearer"})(scope, receive, send)

        body, more = b"", True
        declared = int(headers.get("content-length", 0))
        while more and max(declared, len(body)) <= MAX_BODY_BYTES:
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body", False)
        if max(declared, len(body)) > MAX_BODY_BYTES:
            found = error("too-large", f"a request may hold {MAX_BODY_BYTES // 1024} KiB")
            return await refusal(413, [found])(scope, receive, send)

        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)
