"""What a poll costs the server, for a run of 500,000 steps."""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

from fastapi.testclient import TestClient

from launcher.server.admission import Admission
from launcher.server.app import build_app
from launcher.server.jobs import JobStore

STEPS, POLLS = 500_000, 20
_NUMBERS = "epoch loss grad_norm learning_rate step_seconds tokens_per_second peak_memory_bytes"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        store = JobStore(root := Path(folder), max_queued=1)
        (run := store.run_folder(job := store.add("train", {}, {}))).path.mkdir()
        row = dict.fromkeys(_NUMBERS.split(), 1 / 3)
        with run.metrics_path.open("w") as file:
            file.writelines(json.dumps({"step": n, **row}) + "\n" for n in range(1, STEPS + 1))
        app = build_app(store, Admission(root, None, 2, 0), "token")
        client = TestClient(app, headers={"Authorization": "Bearer token"})
        routes = {
            "an empty page": f"/metrics?offset={STEPS}",
            "a page of 10,000 rows": f"/metrics?offset={STEPS // 2}",
            "the job": "",
        }
        for name, route in routes.items():
            times = []
            for _ in range(POLLS):
                began = time.perf_counter()
                client.get(f"/api/v1/jobs/{job.job_id}{route}").raise_for_status()
                times.append(1000 * (time.perf_counter() - began))
            print(f"{name}: {median(times):.1f} ms ({min(times):.1f} to {max(times):.1f})")


if __name__ == "__main__":
    main()
