"""Train or test a config. MMSegmentation's own tools/train.py and tools/test.py also work, except across CPUs."""

import argparse
import sys
from pathlib import Path

from mmengine.config import Config, DictAction

from seafec.data.masks import MaskError
from seafec.integrations.mmseg import build_runner


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m seafec.integrations.mmseg", description=__doc__)
    parser.add_argument("action", choices=["train", "test"])
    parser.add_argument("config", type=Path)
    parser.add_argument("checkpoint", nargs="?", help="the weights to test, or to start from")
    parser.add_argument("--work-dir", help="for logs and checkpoints; work_dirs/CONFIG unless the config names one")
    parser.add_argument("--resume", action="store_true", help="continue from the checkpoint, or from the latest one")
    parser.add_argument("--cfg-options", nargs="+", action=DictAction, default={}, metavar="KEY=VALUE")
    args = parser.parse_args(argv)
    if args.action == "test" and not args.checkpoint:
        parser.error("test needs a checkpoint")
    try:
        config = Config.fromfile(args.config)
        config.merge_from_dict(args.cfg_options)
        config.work_dir = args.work_dir or config.get("work_dir") or f"work_dirs/{args.config.stem}"
        if args.checkpoint or args.resume:  # a config's load_from names where to start, not where to resume
            config.load_from, config.resume = args.checkpoint, args.resume
        runner = build_runner(config)
        if args.action == "train" and not len(runner.train_dataloader):
            raise MaskError("The training split is smaller than one batch. Lower train_dataloader.batch_size.")
        getattr(runner, args.action)()
    except (MaskError, FileNotFoundError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
