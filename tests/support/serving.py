"""A real server process, and a client of it."""

import os
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil
from processes import until

TOKEN = "a-token"


class Server:
    def __init__(self, root, *flags, env=None):
        self.root, self.flags, self.env, self.launched = root, flags, env or {}, []
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill(jobs_too=True)

    def start(self):
        command = [
            sys.executable,
            "-m",
            "launcher",
            "serve",
            "--root",
            self.root,
            "--port",
            "0",
            *self.flags,
        ]
        variables = os.environ | self.env | {"LAUNCHER_TOKEN": TOKEN}
        self.process = psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=variables)
        self.url = self.process.stdout.readline().split()[-1].removesuffix("/docs")
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.api = httpx.Client(
            base_url=f"{self.url}/api/v1", headers=headers, timeout=60, trust_env=False
        )

    def kill(self, *, jobs_too):
        self.launched += self.process.children()
        for process in [self.process, *self.launched * jobs_too]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def submit(self, body, route="start"):
        answer = self.api.post(f"/train/{route}", json=body)
        assert answer.status_code == 202, answer.text
        return answer.json()["job_id"]

    def job(self, job_id):
        return self.api.get(f"/jobs/{job_id}").json()

    def ended(self, job_id):
        return until(
            lambda: (job := self.job(job_id))["status"] not in ("queued", "running") and job
        )

    def passes_step(self, job_id, step):
        until(lambda: self.job(job_id)["progress"]["step"] > step)
