"""The command serve, which takes training jobs over HTTP."""

import os
import secrets
import socket
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, Timeout

from launcher import terminal
from launcher.cli.parser import Parser, local_path
from launcher.config.topology import count_gpus_without_torch
from launcher.diagnostics import LauncherError
from launcher.libraries import import_extra


def serve_command(words: list[str]) -> int:
    parser = Parser("serve", "--root DIR [--port N] [--model MODEL]")
    help = "requests may name paths in here only, and jobs are kept in its jobs/"
    parser.add_argument("--root", type=local_path, required=True, metavar="DIR", help=help)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on [127.0.0.1]")
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="0 picks one [8000]")
    parser.add_argument("--model", help="the model for requests that name none")
    parser.add_argument("--max_queued", type=int, default=64, metavar="N", help="waiting jobs [64]")
    parser.add_argument("--max_processes", type=int, default=8, metavar="N", help="of one job [8]")
    args = parser.read(words)
    if not args.root.is_dir():
        parser.error(f"--root {args.root} is not a folder")

    uvicorn = import_extra("uvicorn", extra="server")
    import_extra("fastapi", extra="server")
    from launcher.server.admission import Admission
    from launcher.server.app import build_app
    from launcher.server.jobs import JobStore
    from launcher.server.worker import TOKEN_VARIABLE

    root = args.root.resolve()
    if (model := args.model) and Path(model).exists():
        model = str(Path(model).resolve())
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    with _lock(root), _listen(args.host, args.port) as listener:
        admission = Admission(root, model, args.max_processes, count_gpus_without_torch())
        made = secrets.token_urlsafe(24)
        app = build_app(JobStore(root, args.max_queued), admission, token or made)
        terminal.out.print(f"serving {root} at http://{args.host}:{listener.getsockname()[1]}/docs")
        terminal.out.print(f"token: from {TOKEN_VARIABLE}" if token else f"token: {made}")
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
    return 0


def _lock(root: Path) -> AcquireReturnProxy:
    try:
        return FileLock(root / ".server.lock").acquire(timeout=0)
    except Timeout:
        raise LauncherError.of("root-in-use", f"another server is using {root}") from None


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as failure:
        message = f"cannot listen on {host}:{port}: {failure}"
        raise LauncherError.of("port-busy", message, hint="choose another --port") from None
