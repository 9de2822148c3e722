# What both recipes share: the data, the scores and the runtime.
# Each dataset still needs `classes`. Without them, training stops and lists what the masks hold.
custom_imports = dict(imports=["seafec.integrations.mmseg"])
default_scope = "mmseg"

dataset = dict(type="MaskFolderDataset", data_root="data")
loader = dict(num_workers=2, persistent_workers=True)
test_pipeline = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations"), dict(type="PackSegInputs")]
train_dataloader = dict(
    **loader,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(**dataset, data_prefix=dict(img_path="images/train", seg_map_path="masks/train")),
)
val_dataloader = dict(
    **loader,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(**dataset, data_prefix=dict(img_path="images/val", seg_map_path="masks/val"), pipeline=test_pipeline),
)
test_dataloader = dict(
    **loader,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        **dataset, data_prefix=dict(img_path="images/test", seg_map_path="masks/test"), pipeline=test_pipeline
    ),
)
del dataset, loader

model = dict(
    data_preprocessor=dict(
        type="SegDataPreProcessor", mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True
    )
)
val_cfg, test_cfg = dict(type="ValLoop"), dict(type="TestLoop")
test_evaluator = dict(type="IoUMetric", iou_metrics=["mIoU", "mFscore"])
default_hooks = dict(checkpoint=dict(type="CheckpointHook", interval=1, max_keep_ckpts=1, save_best="mIoU"))
env_cfg = dict(cudnn_benchmark=True, mp_cfg=dict(opencv_num_threads=0), dist_cfg=dict(backend="nccl"))
