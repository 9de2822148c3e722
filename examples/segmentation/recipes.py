"""One run's MMSegmentation config: the paper's recipe, with the flags applied."""

import math
from argparse import Namespace
from importlib import import_module
from pathlib import Path

from common.epochs import ShortEpochs
from common.precision import Bf16OptimWrapper
from common.processes import world_size
from common.sweep import Run
from common.variants import CONTROL, patch_arguments
from mmengine.config import Config

from seafec.data.imagery import Imagery
from seafec.integrations.mmseg.imagery import set_imagery
from segmentation.data import FieldData

CONFIGS = Path(__file__).resolve().parents[2] / "integrations" / "mmseg"
RECIPES = {"deeplabv3": "deeplabv3_seafec.py", "msea-net": "msea_net.py"}
MSEA_VARIANTS: dict[str, dict[str, bool] | None] = {
    "unet": None,
    "full": {},
    "no-msca": {"msca_encoder": False, "msca_decoder": False},
    "no-msca-encoder": {"msca_encoder": False},
    "no-msca-decoder": {"msca_decoder": False},
    "no-eeba": {"eeba": False},
    "no-msca-no-eeba": {"msca_encoder": False, "msca_decoder": False, "eeba": False},
    CONTROL: None,
}
MOST_BYTES_IN_MEMORY = 1e9
WINDOW_OVERLAP = 0.25


def load_recipe(model: str) -> Config:
    return Config.fromfile(CONFIGS / RECIPES[model])


def run_config(args: Namespace, data: FieldData, run: Run) -> Config:
    config = load_recipe(args.model)
    imagery = Imagery.measure([data.pairs[index].photo for index in data.split(run).train])
    set_imagery(config, imagery)
    (_set_deeplab if args.model == "deeplabv3" else _set_msea_net)(config, args, data, run.variant)
    size, stride = args.image_size, round(args.image_size * (1 - WINDOW_OVERLAP))
    config.model.data_preprocessor.size = (size, size)
    config.model.test_cfg.update(crop_size=(size, size), stride=(stride, stride))
    config.model.decode_head.num_classes = len(data.legend.names)
    _set_data(config, args, data, run)
    _set_training(config, args, data)
    config.work_dir, config.experiment_name = str(run.folder), run.name
    config.randomness = {"seed": run.seed, "diff_rank_seed": True}
    config.log_level = "ERROR"
    return config


def _set_deeplab(config: Config, args: Namespace, data: FieldData, variant: str) -> None:
    model, dataset = config.model, config.train_dataloader.dataset
    if arguments := patch_arguments(variant, args):
        model.patch = {**arguments, "targets": args.targets[0] if len(args.targets) == 1 else args.targets}
    else:
        model.type = "EncoderDecoder"
        del model["patch"]
    model.backbone.update(depth=args.depth, init_cfg=None)
    model.decode_head.in_channels = 512 if args.depth == 18 else 2048
    steps = {step.type: step for step in dataset.pipeline}
    steps["RandomCrop"].crop_size = (args.image_size, args.image_size)
    pixel_bytes = 1 + len(dataset.imagery.bands) * (1 if dataset.imagery.dtype == "uint8" else 4)  # with the mask
    if data.pixel_count * args.scale**2 * pixel_bytes <= MOST_BYTES_IN_MEMORY:
        dataset.patches = {"size": None, "scale": args.scale}
    else:
        steps["Rescale"].ratio = tuple(args.scale * ratio for ratio in steps["Rescale"].ratio)


def _set_msea_net(config: Config, args: Namespace, data: FieldData, variant: str) -> None:
    if (ablation := MSEA_VARIANTS[variant]) is not None:
        config.model.backbone.update(ablation)
    elif args.encoder:
        config.custom_imports.imports.append("segmentation.unet")
        import_module("segmentation.unet")
        config.model.backbone.type = "EncoderUNet"
        config.model.decode_head.update(in_channels=16, channels=16)
        config.model.data_preprocessor.test_cfg = {"size_divisor": 32}
    else:
        # Up-convolutions, as in the original. mmseg's interpolation would fix the image size in the ONNX file.
        bands = len(config.train_dataloader.dataset.imagery.bands)
        config.model.backbone = {"type": "UNet", "in_channels": bands, "upsample_cfg": {"type": "DeconvModule"}}
        config.model.decode_head.update(in_channels=64, channels=64)
        config.model.data_preprocessor.test_cfg = {"size_divisor": 16}  # for a photo smaller than one window
    if args.encoder:
        config.model.backbone.update(encoder=args.encoder, pretrained=not args.scratch)
    if args.weights:
        config.model.backbone.encoder_options = {"pretrained_cfg_overlay": {"file": str(args.weights.absolute())}}
    patches = config.train_dataloader.dataset.patches
    patches.update(size=args.image_size, scale=args.scale, min_weed=args.min_weed, weeds=data.weeds)


def _set_data(config: Config, args: Namespace, data: FieldData, run: Run) -> None:
    # Before LoadAnnotations, so that predictions are scored against the mask at its own size.
    config.test_pipeline.insert(1, {"type": "Rescale", "ratio": args.scale})
    for loader, part in ("train", "train"), ("val", "val"), ("test", "val" if args.val_only else "test"):
        settings = config[f"{loader}_dataloader"]
        workers = args.workers if loader == "train" else min(args.workers, 1)
        settings.update(num_workers=workers, persistent_workers=workers > 0)
        settings.dataset.update(
            data_root=None,
            data_prefix={"img_path": str(args.images.absolute()), "seg_map_path": str(args.masks.absolute())},
            ann_file=str((run.folder / f"{part}.txt").absolute()),
            classes=args.classes or data.entries,
            against_rest=data.merged,
            snap=args.snap,
            polygons=data.polygons,
            metainfo={"resolution": args.resolution or data.masks.resolution},
        )
        if loader != "train":
            settings.dataset.pipeline = config.test_pipeline

    batch, uneven = divmod(args.batch_size, world_size())
    if uneven:
        raise ValueError(f"--batch-size {args.batch_size} cannot be shared evenly by {world_size()} processes.")
    if args.model == "deeplabv3":
        batch = min(batch, math.ceil(len(data.split(run).train) / world_size()))
        if batch < 2:
            raise ValueError("DeepLabV3 needs a batch of at least 2 training photos in each process.")
    config.train_dataloader.batch_size = batch
    if args.epochs % 1:
        config.custom_imports.imports.append(ShortEpochs.__module__)
        config.train_dataloader.sampler.update(type=ShortEpochs.__name__, epochs=args.epochs, batch_size=batch)


def _set_training(config: Config, args: Namespace, data: FieldData) -> None:
    msea_net = args.model == "msea-net"
    dice_focal = args.loss == "dice-focal" if args.loss else msea_net and len(data.legend.names) == 2
    loss = {"type": "DiceFocalLoss"} if dice_focal else {"type": "CrossEntropyLoss", "avg_non_ignore": True}
    config.model.decode_head.loss_decode = loss
    config.val_evaluator = [{"type": "IoUMetric"}, {"type": "ValidationLoss", "loss": loss}]

    # Each paper has one of the optimisers, and only SEAFEC's has a schedule.
    config.optim_wrapper = load_recipe("deeplabv3" if args.optimizer == "sgd" else "msea-net").optim_wrapper
    config.optim_wrapper.optimizer.update(lr=args.lr, fused=True)
    if args.bf16:
        config.custom_imports.imports.append(Bf16OptimWrapper.__module__)
        config.optim_wrapper.type = Bf16OptimWrapper.__name__
    config.param_scheduler = load_recipe("deeplabv3").param_scheduler if args.schedule == "poly" else None
    config.train_cfg.update(max_epochs=math.ceil(args.epochs), val_interval=args.val_interval)

    checkpoint = config.default_hooks.checkpoint
    checkpoint.update(interval=-1, save_last=False)  # the best weights alone
    stopping = {"type": "EarlyStoppingHook", "monitor": checkpoint.save_best, "min_delta": 0}
    stopping |= {"rule": "less" if msea_net else "greater", "patience": math.ceil(args.patience / args.val_interval)}
    config.custom_hooks = [stopping] if args.patience else []
