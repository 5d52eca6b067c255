"""The HTTP API, against real server processes."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import metrics, python, record, until
from pytest import approx
from serving import TOKEN, Server

pytestmark = pytest.mark.ranks

SMALL = {"training_data_dir": "data/training", "max_length": 32, "device": "cpu"}
ENDLESS = SMALL | {"max_steps": 10**6}


@pytest.fixture
def serve(model, text, tmp_path):
    root, servers = tmp_path / "root", []
    (root / "data/training").mkdir(parents=True)
    shutil.copy(text, root / "data/training")

    def start(*flags):
        servers.append(Server(root, "--model", model, *flags))
        return servers[-1]

    yield start
    for server in servers:
        server.kill(jobs_too=True)


def assert_ran(job, strategy):
    assert job["status"] == "succeeded", job["failure"]
    assert job["observed"]["parameter_share"] == approx(0.5, abs=0.02)
    assert job["observed"]["fsdp_sharding_strategy"] == strategy
    assert job["progress"]["step"] == job["progress"]["last_step"]


def test_a_job_runs_and_shows_its_metrics_and_log(serve):
    server = serve()
    job = server.submit(SMALL | {"profile": "shard_grad_op", "max_steps": 2})
    assert_ran(server.ended(job), "SHARD_GRAD_OP")
    assert server.api.get(f"/jobs/{job}/metrics").json()["next_offset"] == 2
    assert "verified" in server.api.get(f"/jobs/{job}/logs").json()["text"]


@pytest.mark.full
def test_jobs_run_what_was_asked(serve):
    server = serve()
    override = server.submit(
        SMALL | {"profile": "full_shard", "fsdp_sharding_strategy": "SHARD_GRAD_OP", "max_steps": 3}
    )
    named = server.submit(
        SMALL | {"profile": "shard_grad_op", "max_steps": 2, "use_bf16": None, "epochs": 3},
        "pretrain",
    )
    broken = server.submit(SMALL | {"batch_size": 9999})
    as_it_stands = server.submit(
        {"training_data_dir": "data/training", "epochs": 10, "use_fsdp": True}
        | {"fsdp_sharding_strategy": "FULL_SHARD", "fsdp_mixed_precision": "bf16", "use_bf16": True}
    )
    assert_ran(server.ended(override), "SHARD_GRAD_OP")
    assert server.job(as_it_stands)["status"] == "queued"
    assert_ran(server.ended(named), "SHARD_GRAD_OP")
    assert server.job(named)["settings"]["mixed_precision"]["source"] == "profile"
    assert "no-effect" in [each["code"] for each in server.job(named)["warnings"]]
    assert "too little data" in server.ended(broken)["failure"]
    assert server.job(broken)["failure_code"] == "too-little-data"
    assert server.ended(as_it_stands)["observed"]["param_dtype"] == "bf16"

    page = server.api.get(f"/jobs/{override}/metrics", params={"offset": 1}).json()
    assert ([row["step"] for row in page["metrics"]], page["next_offset"]) == ([2, 3], 3)
    log = server.api.get(f"/jobs/{override}/logs").json()
    assert "verified" in log["text"]
    assert (
        server.api.get(f"/jobs/{override}/logs", params={"offset": log["next_offset"]}).json()[
            "text"
        ]
        == ""
    )
    assert server.api.post(f"/jobs/{override}/resume").status_code == 409


def test_a_waiting_job_is_cancelled_and_resumed_and_a_full_queue_refuses(serve):
    server = serve("--max_queued", "1")
    running = server.submit(ENDLESS)
    until(lambda: server.job(running)["status"] == "running" and server.process.children())
    waiting = server.submit(SMALL)
    assert server.api.post("/train/start", json=SMALL).status_code == 429
    assert server.api.post(f"/jobs/{waiting}/cancel").json()["status"] == "cancelled"
    assert server.api.post(f"/jobs/{waiting}/resume").json()["status"] == "queued"


@pytest.mark.full
def test_cancel_resume_and_a_killed_server_lose_nothing(serve):
    server, steps = serve(), 150
    first = server.submit(SMALL | {"use_fsdp": True, "max_steps": steps, "save_steps": 10})
    run = server.root / server.job(first)["output_dir"]
    server.passes_step(first, 2)
    server.api.post(f"/jobs/{first}/cancel")
    stopped = server.ended(first)
    assert (
        stopped["status"] == "cancelled"
        and (run / f"checkpoints/step-{stopped['progress']['step']}").exists()
    )

    server.api.post(f"/jobs/{first}/resume")
    second = server.submit(SMALL | {"max_steps": 1})
    server.passes_step(first, 30)
    server.kill(jobs_too=True)  # as a power cut would
    server.start()
    server.passes_step(first, 70)
    server.kill(jobs_too=False)  # the job goes on by itself, and must be adopted
    server.start()

    assert_ran(server.ended(first), "FULL_SHARD")
    assert server.ended(second)["status"] == "succeeded"
    assert metrics(run, "step") == list(range(1, steps + 1))
    starts = [
        server.api.get(f"/jobs/{job}/logs").json()["text"].count("verified")
        for job in (first, second)
    ]
    assert starts == [3, 1]


def test_refusals_queue_nothing(serve, model, tmp_path):
    server = serve()
    (tmp_path / "secret.txt").write_text("outside")
    (server.root / "linked").mkdir()
    (server.root / "linked/inner.txt").symlink_to(tmp_path / "secret.txt")
    refused = [
        *(
            ({"training_data_dir": path}, "outside the root")
            for path in ["../secret.txt", str(tmp_path), "linked"]
        ),
        *(
            ({key: "../secret.txt"}, "outside the root")
            for key in ["profile", "eval_data", "model_name_or_path"]
        ),
        *(
            ({"training_data_dir": None, "data": data}, words)
            for data, words in [
                ("../secret.txt", "outside the root"),
                (["data/training", {"path": "linked"}], "outside the root"),
                ([{"path": "~"}], "outside the root"),
                ([{"path": "data/*"}], "there is no"),
                (["an/organisation"], "there is no"),
                ([["data"]], "a source's path"),
            ]
        ),
        ({"data": "data"}, "given twice"),
        ({"data_sources": '["/"]'}, "cannot set"),
        ({"resume_from_checkpoint": "data"}, "cannot set"),
        ({"model": str(model)}, "outside the root"),
        ({"training_data_dir": "data/*"}, "there is no"),
        ({"fsdp_sharding_stratgy": 2}, "did you mean fsdp_sharding_strategy"),
        ({"use_fsdp": False, "fsdp_sharding_strategy": "FULL_SHARD"}, "contradicts"),
        ({"training_data_dir": None}, "data or training_data_dir is missing"),
        ({"epochs": "many"}, "takes a number"),
        ({"num_processes": 9}, "limit of 8"),
        ({"text_column": "a\0"}, "cannot be printed"),
        *(
            ({key: "1"}, "cannot set")
            for key in ["output_dir", "trust_remote_code", "main_process_ip", "chat-template"]
        ),
    ]
    for fields, words in refused:
        answer = server.api.post("/train/start", json=SMALL | fields)
        assert (answer.status_code, words in answer.text) == (422, True), answer.text
    for depth in (900, 10_000):
        body, kind = (
            '{"seed": ' + "[" * depth + "]" * depth + "}",
            {"Content-Type": "application/json"},
        )
        answer = server.api.post("/train/start", content=body, headers=kind)
        assert (answer.status_code, answer.json()["diagnostics"][0]["code"]) == (422, "too-deep")
    for header in ["", "Bearer wrong", f"Basic {TOKEN}"]:
        assert (
            server.api.post(
                "/train/start", json=SMALL, headers={"Authorization": header}
            ).status_code
            == 401
        )
    assert (
        server.api.post("/train/start", json=SMALL | {"text_column": "x" * 10**5}).status_code
        == 413
    )
    streamed = server.api.post("/train/start", content=iter([b" " * 40_000] * 2))
    assert (streamed.status_code, streamed.json()["diagnostics"][0]["code"]) == (413, "too-large")
    assert server.api.get("/jobs").json() == {"jobs": []}


def test_explain_counts_only_what_was_sent(serve):
    api = serve().api

    def value(key, **body):
        return api.post("/explain", json=body).json()["settings"][key]["value"]

    assert (
        value("use_fsdp") is False
        and value("fsdp_sharding_strategy", use_fsdp=True) == "FULL_SHARD"
    )
    assert value("mixed_precision", profile="auto", gpu_memory=24, global_batch_size=8) == "bf16"
    assert value("mixed_precision", fsdp_mixed_precision=None, use_bf16=True) == "bf16"
    for listed in api.get("/profiles").json()["profiles"]:
        assert (
            value("fsdp_sharding_strategy", profile=listed["name"])
            == listed["fsdp_sharding_strategy"]
        )


@pytest.mark.full
def test_fifty_at_once_and_the_description_matches_the_answers(serve, tmp_path):
    server = serve("--max_queued", "20")
    running = server.submit(ENDLESS)
    until(lambda: server.job(running)["status"] == "running" and server.process.children())[
        0
    ].suspend()
    with ThreadPoolExecutor(50) as pool:
        answers = list(
            pool.map(
                lambda seed: server.api.post("/train/start", json=SMALL | {"seed": seed}), range(50)
            )
        )
    assert sorted(answer.status_code for answer in answers) == [202] * 20 + [429] * 30
    accepted = [answer.json()["job_id"] for answer in answers if answer.is_success]
    assert sorted(job["job_id"] for job in server.api.get("/jobs").json()["jobs"]) == sorted(
        [running, *accepted]
    )

    server.api.post(f"/jobs/{accepted[0]}/cancel")
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"
    words = [
        "run",
        f"{server.url}/openapi.json",
        "--checks",
        checks,
        "--header",
        f"Authorization: Bearer {TOKEN}",
    ]
    words += [
        "--phases",
        "examples,fuzzing,stateful",
        "--max-examples",
        10,
        "--seed",
        0,
        "--suppress-health-check",
        "all",
    ]
    python(
        "-c", "from schemathesis.cli import schemathesis; schemathesis()", *words, cwd=tmp_path
    ).ok()


@pytest.mark.full
def test_one_jobs_files_are_its_own_trouble(serve):
    server = serve()
    named = {"run_name": "first", "eval_fraction": 0.1, "max_steps": 2}
    sources = [{"path": "data/training", "max_rows": 150}]
    first = server.submit(SMALL | named | {"training_data_dir": None, "data": sources})
    deleted, closed, last = (server.submit(SMALL | {"max_steps": 1}) for _ in range(3))
    shutil.rmtree(server.root / "jobs" / deleted)
    (server.root / "jobs" / closed / "output.log").mkdir()
    assert server.api.post(f"/jobs/{deleted}/cancel").status_code == 404
    assert server.ended(last)["failure"] is None
    assert server.job(closed)["failure_code"] == "bad-folder"
    (job,) = server.api.get("/jobs", params={"name": "first"}).json()["jobs"]
    run = server.root / job["output_dir"]
    assert job["progress"]["eval_loss"] == metrics(run, "eval_loss")[0]
    assert record(run)["recipe"]["data"]["value"][0]["max_rows"] == 150

    def faults():
        return {job["job_id"] for job in server.api.get("/jobs").json()["jobs"] if job["fault"]}

    (server.root / server.job(last)["output_dir"] / "run.json").write_text("")
    assert faults() == {last} and server.job(last)["progress"]["step"] == 1
    failed = server.api.get("/jobs", params={"status": "failed"}).json()["jobs"]
    assert [job["job_id"] for job in failed] == [closed]
    with (run / "metrics.jsonl").open("a") as file:
        file.write("\n")
    assert faults() == {first, last} and server.job(first)["progress"]["step"] == 2

    rows = (f'{{"step": {step}, "loss": 1.0}}\n' for step in range(1, 500_001))
    (run / "metrics.jsonl").write_text("".join(rows))
    before = server.process.io_counters().read_chars
    page = server.api.get(f"/jobs/{first}/metrics", params={"offset": 499_998}).json()
    assert ([row["step"] for row in page["metrics"]], page["next_offset"]) == (
        [499_999, 500_000],
        500_000,
    )
    assert server.process.io_counters().read_chars - before < 10**6
