"""An S3 server for the tests and the benchmarks, which can be made to fail and to be slow."""

import io
import logging
import os
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from werkzeug.serving import make_server

# These two let the request through. One drops the answer, and one outlasts an impatient client.
DROPPED, TIMEOUT = 0, -1
_CLIENT_SECONDS = 2


class Bucket:
    def __init__(self) -> None:
        from moto.server import DomainDispatcherApplication, create_backend_app

        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self._s3, self._servers = DomainDispatcherApplication(create_backend_app), list[Any]()
        self._one_at_a_time = threading.Lock()  # moto's conditional writes are not atomic
        self._fault: Callable[[str, str], int | None] | None = None
        self.requests: list[tuple[str, str, str | None]] = []
        self.delay, self.faults = 0.0, 0
        self.variables = self.listen("127.0.0.1")
        os.environ.update(self.variables)
        self.files().mkdir("tests")

    def listen(self, host: str) -> dict[str, str]:
        """Serves at one more address, and returns the environment that leads there."""
        self._servers.append(server := make_server(host, 0, self._answer, threaded=True))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return {
            "AWS_ENDPOINT_URL": f"http://{host}:{server.port}",
            "AWS_ACCESS_KEY_ID": "an-access-key",
            "AWS_SECRET_ACCESS_KEY": "a-secret-of-the-tests",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": host,
        }

    def files(self) -> Any:
        import s3fs

        return s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)

    def url(self) -> str:
        return f"s3://tests/{uuid.uuid4().hex}"

    def upload(self, folder: Path) -> str:
        self.files().put(f"{folder}/", url := self.url(), recursive=True)
        return url

    @contextmanager
    def failing(
        self,
        share: float = 1.0,
        when: Callable[[str, str], object] = lambda method, path: True,
        statuses: Sequence[int] = (500, 503),
    ) -> Iterator[None]:
        draw = random.Random(self.faults)
        self._fault = lambda *request: (
            draw.choice(statuses) if when(*request) and draw.random() < share else None
        )
        try:
            yield
        finally:
            self._fault = None

    def close(self) -> None:
        for server in self._servers:
            server.shutdown()

    def _answer(self, environ: dict[str, Any], start_response: Any) -> list[bytes]:
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append((*request, environ.get("HTTP_RANGE")))
        time.sleep(self.delay)
        body = environ["wsgi.input"].read(size := int(environ.get("CONTENT_LENGTH") or 0))
        if size:  # a client that stops in mid-upload must hold up no other
            environ["wsgi.input"] = io.BytesIO(body)
        if len(body) < size:
            raise ConnectionError
        status = plant(*request) if (plant := self._fault) else None
        self.faults += status is not None
        if status is not None and status > 0:
            start_response(f"{status} Planted", [("Content-Type", "application/xml")])
            code = {404: "NoSuchUpload", 503: "SlowDown"}.get(status, "InternalError")
            error = f"<Error><Code>{code}</Code><Message>planted</Message></Error>".encode()
            return [] if request[0] == "HEAD" else [error]
        with self._one_at_a_time:
            answer = list(self._s3(environ, start_response))
        if status is None:
            return answer
        time.sleep((_CLIENT_SECONDS + 0.5) * (status == TIMEOUT))
        environ["werkzeug.socket"].shutdown(2)
        raise ConnectionError


def be_impatient(variables: dict[str, str], pause: float = 0.01) -> None:
    """Lets this process reach the server, and retry without the usual long pauses."""
    import s3fs

    from launcher.storage import remote

    os.environ.update(variables)
    s3fs.S3FileSystem.retries, s3fs.S3FileSystem.read_timeout = 1, _CLIENT_SECONDS
    remote.RETRY_PAUSES = (pause,) * 7
