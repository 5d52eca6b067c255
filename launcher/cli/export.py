import os
from contextlib import suppress
from pathlib import Path

from launcher import terminal
from launcher.cli.parser import Parser, local_path
from launcher.runs.checkpoints import no_checkpoint_at
from launcher.runs.files import finish_replacing


def main(words: list[str]) -> int:
    parser = Parser("export", "CHECKPOINT OUT [--merge] [--save_dtype DTYPE]")
    help = "a checkpoint, a run folder (its best or newest), or with --merge an adapter"
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help=help)
    parser.add_argument("out", type=local_path, metavar="OUT", help="a new folder")
    parser.add_argument("--merge", action="store_true", help="merge a LoRA adapter into its model")
    parser.add_argument(
        *("--save_dtype", "--dtype"),
        type=str.lower,
        choices=["fp32", "bf16", "fp16"],
        help="by default that of the run, or of the adapter's model",
    )
    parser.add_argument("--trust_remote_code", action="store_true", help="run the model's own code")
    args = parser.read(words)
    with suppress(OSError):
        finish_replacing(args.checkpoint)
    if not os.path.exists(args.checkpoint):
        raise no_checkpoint_at(args.checkpoint)

    from launcher.model.export import export
    from launcher.quiet import quiet_libraries

    with quiet_libraries():
        source, remarks = export(
            args.checkpoint,
            args.out,
            merge=args.merge,
            dtype_name=args.save_dtype,
            trust_remote_code=args.trust_remote_code,
        )
    terminal.report(remarks)
    terminal.out.print(f"exported {source} to {args.out}")
    return 0
