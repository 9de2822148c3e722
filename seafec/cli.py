"""The `seafec` command."""

import argparse
import signal
import sys
from pathlib import Path

from seafec.deploy.tiling import OVERLAP
from seafec.extras import MissingExtraError, needs

USER_ERRORS = (ValueError, RuntimeError, OSError)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="seafec", description="Tools for models with seafec's layers.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("yolo", help="Ultralytics' own command, with seafec's modules known")
    about = (
        "write a class map, an overlay and the cover of each class, and if asked a spray map, for images of any size"
    )
    segment = commands.add_parser("segment", help=about, description=about)
    add = segment.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX file from examples/segment.py or seafec.export_onnx")
    add("images", type=Path, metavar="IMAGE", nargs="+", help="a JPEG, PNG or GeoTIFF file")
    add("--out", type=Path, metavar="DIR", required=True, help="the folder for the results")
    add("--bands", type=int, metavar="N", nargs="+", help="the image's bands to use, in the model's order, from 1")
    add("--scale", type=float, help="resize by this, to the plants' size in training (default: by resolution)")
    add("--nodata", metavar="VALUE", help="the value of a blank surround that the file does not mark, or 'none'")
    add("--tile", type=int, help="the side of a tile (default: the model's)")
    add("--overlap", type=float, default=OVERLAP, help="a fraction of the tile, or pixels (default: %(default)s)")
    add("--batch-size", type=int, help="tiles to a call; raise it on a GPU")
    add("--quiet", action="store_true", help="show no progress")
    add = segment.add_argument_group("a spray map, with lengths in metres").add_argument
    add("--spray", metavar="CLASS", nargs="+", help="the classes to spray")
    add("--cell", type=float, help="the side of a cell (default: 1)")
    add("--buffer", type=float, help="also spray cells that are this near a plant (default: 0)")
    add("--min-patch", type=float, help="leave patches that are less than this across (default: 0)")
    about = "write a CSV of each photo's likeliest classes, with their probabilities"
    add = commands.add_parser("classify", help=about, description=about).add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX file from examples/classify.py or seafec.export_onnx")
    add("photos", type=Path, metavar="PHOTO", nargs="+", help="a photo, or a folder to search for them")
    add("--out", type=Path, metavar="FILE.csv", help="the file to write (default: standard output)")
    add("--top", type=int, default=3, help="classes for each photo (default: %(default)s)")
    about = "report which backend runs where, test the fused kernels, and turn them on for a GPU that passes"
    add = commands.add_parser("check", help=about, description=about).add_argument
    add("--backend", choices=["numba", "triton"], help="what to test (default: triton with a GPU, numba without)")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for one case (default: %(default)s)")
    return parser


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    try:
        if argv[:1] == ["yolo"]:
            with needs("ultralytics"):
                from seafec.integrations.ultralytics.cli import run
            run(argv[1:])
        elif argv[:1] == ["classify"]:
            classify(build_parser().parse_args(argv))
        elif argv[:1] == ["check"]:
            check(build_parser().parse_args(argv))
        else:
            segment(build_parser().parse_args(argv))
    except MissingExtraError as error:
        sys.exit(f"seafec: {error}")


def check(args: argparse.Namespace) -> None:
    from seafec.check import command

    if not 0 < args.timeout <= 86400:
        sys.exit(f"seafec: --timeout must be above 0 and at most 86400 seconds, but is {args.timeout:g}")
    try:
        passed = command.check(args.backend, args.timeout)
    except OSError as error:
        sys.exit(f"seafec: {error}. Nothing was recorded. SEAFEC_CACHE names the folder for records.")
    except KeyboardInterrupt:
        print("seafec: Interrupted. Nothing was recorded for the device in progress.", file=sys.stderr)
        sys.exit(130)
    if not passed:
        sys.exit(1)


def classify(args: argparse.Namespace) -> None:
    with needs("geo"):
        import onnxruntime  # noqa: F401
    from seafec.deploy.classify import classify_files

    try:
        faults = classify_files(args.model, args.photos, args.top, args.out)
    except USER_ERRORS as error:
        sys.exit(f"seafec: {error}")
    if faults:
        sys.exit("\n".join(f"seafec: {fault}" for fault in faults))


def segment(args: argparse.Namespace) -> None:
    with needs("geo"):
        import onnxruntime  # noqa: F401

    # Being stopped by a scheduler or a closed terminal should clean up as Ctrl-C does.
    stops = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    stops = [stop for stop in stops if signal.getsignal(stop) != signal.SIG_IGN]  # as under nohup
    previous = {stop: signal.signal(stop, signal.default_int_handler) for stop in stops}
    try:
        segment_images(args)
    except USER_ERRORS as error:
        sys.exit(f"seafec: {error}")
    except KeyboardInterrupt:
        print("seafec: Interrupted. Each image has its earlier results or its new ones, whole.", file=sys.stderr)
        sys.exit(130)
    finally:
        for stop, handler in previous.items():
            signal.signal(stop, handler)


def segment_images(args: argparse.Namespace) -> None:
    from seafec.deploy import OnnxModel
    from seafec.deploy.segment import Options, plan_outputs, segment_file

    plan = plan_outputs(args.images, args.out, args.model)
    model = OnnxModel(args.model)
    if model.info is None:
        raise ValueError(
            f"{args.model} has no metadata with its classes and normalisation. "
            "Write it with examples/segment.py, or with seafec.export_onnx(..., info=SegmenterInfo(...))."
        )
    lengths = {name: value for name in ("cell", "buffer", "min_patch") if (value := getattr(args, name)) is not None}
    if any(name not in model.info.classes for name in args.spray or ()) or (lengths and not args.spray):
        raise ValueError(
            f"A spray map needs --spray with some of the model's classes: {', '.join(model.info.classes)}."
        )
    spray = None
    if args.spray:
        from seafec.deploy.spray import Spray  # whose libraries take a second to load

        spray = Spray([model.info.classes.index(name) for name in args.spray], **lengths)
    options = Options(args.bands, args.scale, args.nodata, args.tile, args.overlap, args.batch_size, args.quiet, spray)

    failed = 0
    for image, outputs in plan.items():
        try:
            segment_file(model, image, outputs, options)
        except USER_ERRORS as error:  # one bad photo should not stop a flight's worth
            print(f"seafec: {error}" if image.name in str(error) else f"seafec: {image}: {error}", file=sys.stderr)
            failed += 1
    if failed:
        sys.exit(f"seafec: {failed} of {len(plan)} images failed." if len(plan) > 1 else 1)


if __name__ == "__main__":
    main()
