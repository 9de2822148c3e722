"""Train or test a config, or export its checkpoint for `seafec segment`."""

import argparse
import sys
from pathlib import Path

from mmengine.config import Config, DictAction

from seafec.deploy import ExportError
from seafec.extras import MissingExtraError
from seafec.integrations.mmseg import build_runner, export_segmenter


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m seafec.integrations.mmseg", description=__doc__)
    parser.add_argument("action", choices=["train", "test", "export"])
    parser.add_argument("config", type=Path)
    parser.add_argument("checkpoint", nargs="?", help="the weights to test or export, or to start from")
    parser.add_argument("--work-dir", help="for logs and checkpoints; work_dirs/CONFIG unless the config names one")
    parser.add_argument("--resume", action="store_true", help="continue from the checkpoint, or from the latest one")
    parser.add_argument("--out", type=Path, help="the file to export to; by default the checkpoint's name with .onnx")
    parser.add_argument("--scale", type=float, help="for export: by how much the test pipeline resizes your photos")
    parser.add_argument("--cfg-options", nargs="+", action=DictAction, default={}, metavar="KEY=VALUE")
    args = parser.parse_args(argv)
    if args.action != "train" and not args.checkpoint:
        parser.error(f"{args.action} needs a checkpoint")
    try:
        config = Config.fromfile(args.config)
        config.merge_from_dict(args.cfg_options)
        if args.action == "export":
            path = args.out or Path(args.checkpoint).with_suffix(".onnx")
            return print(f"Wrote {export_segmenter(config, args.checkpoint, path, args.scale)}")
        config.work_dir = args.work_dir or config.get("work_dir") or f"work_dirs/{args.config.stem}"
        if args.checkpoint or args.resume:  # a config's load_from names where to start, not where to resume
            config.load_from, config.resume = args.checkpoint, args.resume
        runner = build_runner(config)
        if args.action == "train" and not len(runner.train_dataloader):
            raise ValueError("The training split is smaller than one batch. Lower train_dataloader.batch_size.")
        getattr(runner, args.action)()
    except (ValueError, FileNotFoundError, ExportError, MissingExtraError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
