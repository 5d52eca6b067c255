"""An S3 server on loopback, which can be made to fail and to be slow."""

import logging
import os
import random
import threading
import time
import uuid
from contextlib import contextmanager

from werkzeug.serving import make_server


class Bucket:
    def __init__(self, host="127.0.0.1"):
        from moto.server import DomainDispatcherApplication, create_backend_app

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._s3, self._one_at_a_time = (
            DomainDispatcherApplication(create_backend_app),
            threading.Lock(),
        )
        self.requests, self.delay, self._fault, self.faults = [], 0.0, None, 0
        self._server = make_server(host, 0, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://{host}:{self._server.port}",
            "AWS_ACCESS_KEY_ID": "an-access-key",
            "AWS_SECRET_ACCESS_KEY": "a-secret-of-the-tests",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": host,
        }
        os.environ.update(self.variables)
        self.files().mkdir("tests")

    def files(self):
        import s3fs

        return s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)

    def url(self):
        return f"s3://tests/{uuid.uuid4().hex}"

    def upload(self, folder):
        self.files().put(f"{folder}/", url := self.url(), recursive=True)
        return url

    @contextmanager
    def failing(self, share=1.0, when=lambda method, path: True, statuses=(500, 503)):
        """A status of None lets the request through and then drops its answer."""
        draw = random.Random(0)
        self._fault = lambda *request: (
            when(*request) and draw.random() < share and [draw.choice(statuses)]
        )
        try:
            yield
        finally:
            self._fault = None

    def _answer(self, environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append((*request, environ.get("HTTP_RANGE")))
        time.sleep(self.delay)
        if fault := self._fault and self._fault(*request):
            self.faults += 1
            if fault == [None]:
                with self._one_at_a_time:
                    list(self._s3(environ, lambda *_: None))
                environ["werkzeug.socket"].shutdown(2)
                raise ConnectionError
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(f"{fault[0]} Planted", [("Content-Type", "application/xml")])
            code = "SlowDown" if fault == [503] else "InternalError"
            return [f"<Error><Code>{code}</Code><Message>planted</Message></Error>".encode()]
        with self._one_at_a_time:  # moto's conditional writes are not atomic by themselves
            return list(self._s3(environ, start_response))

    def close(self):
        self._server.shutdown()


def reach(variables):
    """Lets this process reach the bucket, and retry without the usual long pauses."""
    import s3fs

    from launcher.storage import remote

    os.environ.update(variables)
    s3fs.S3FileSystem.retries = 1
    remote.RETRY_PAUSES = (0.01,) * 7
