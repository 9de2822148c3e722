"""`seafec yolo ...`: Ultralytics' own command, in a process that knows our modules."""

import sys

from ultralytics import cfg, utils


def run(args: list[str]) -> None:
    # Ultralytics reads these lists, and saves predictions only if the program in them is called yolo.
    before = list(cfg.ARGV)
    cfg.ARGV[:] = utils.ARGV[:] = ["yolo", *args]
    try:
        cfg.entrypoint()
    except (ValueError, OSError, SyntaxError) as error:  # it reports a wrong argument as a SyntaxError
        sys.exit(f"seafec: {error}")
    finally:
        cfg.ARGV[:] = utils.ARGV[:] = before
