"""Does SEAFEC, or MSEA-Net, help on your weed masks? Trains each variant with MMSegmentation and compares them.

    python examples/segment.py --images photos/ --masks masks/ --model deeplabv3 --variants stock seafec --seeds 0 1 2

The defaults are the papers' recipes, from integrations/mmseg.
"""

from collections.abc import Sequence
from functools import partial

from common.flags import run_script

from seafec.extras import needs


def main(argv: Sequence[str] | None = None) -> None:
    with needs("examples"):
        from common.copies import count_copies
        from common.processes import is_main
        from common.sweep import planned_runs, sweep
        from segmentation.data import FieldData
        from segmentation.flags import parse_flags
        from segmentation.training import load_model, train_and_score

    args = parse_flags(__doc__, argv)
    data = FieldData(args)
    for run in planned_runs(args):
        data.split(run)  # a split that cannot be made stops us before any training
    if is_main():
        print(data)
    train, load = partial(train_and_score, data=data), partial(load_model, args)
    sweep(args, train, load, data=data.files, copies=count_copies(data.copies), metrics=["miou", "boundary_f1"])


if __name__ == "__main__":
    run_script(main)
