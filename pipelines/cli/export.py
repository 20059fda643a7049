"""`truestep export`."""

from collections.abc import Sequence

from truestep.pipelines.cli.flags import Parser


def main(argv: Sequence[str]) -> None:
    """Write a checkpoint's policy as a file that needs only torch, or as ONNX."""
    parser = Parser("truestep export", main.__doc__)
    parser.add_argument("run", help="the run's folder, or one of its checkpoint files")
    parser.add_argument("--best", action="store_true", help="the best checkpoint, not the latest")
    parser.add_argument("--checkpoint", help="another checkpoint: its iteration, or its file")
    parser.add_argument("--onnx", action="store_true", help="ONNX, checked against onnxruntime")
    parser.add_argument("--out", metavar="FOLDER", help="where to write [the run's folder]")
    options = vars(parser.parse_args(argv))

    from truestep.pipelines import export

    for file in export(options.pop("run"), **options):
        print(f"Wrote {file}")
