# The MSEA-Net paper's recipe, for weed against the rest.
_base_ = "./field_photos.py"

model = dict(
    type="EncoderDecoder",
    data_preprocessor=dict(size=(256, 256)),
    backbone=dict(type="MSEANet"),
    decode_head=dict(
        type="FCNHead",
        in_channels=32,
        channels=32,
        num_convs=0,
        concat_input=False,
        dropout_ratio=0,
        num_classes=2,
        loss_decode=dict(type="DiceFocalLoss"),
    ),
    test_cfg=dict(mode="slide", crop_size=(256, 256), stride=(192, 192)),
)

train_dataloader = dict(
    batch_size=64,
    dataset=dict(
        patches=dict(size=256, min_weed=0.03, weeds=["weed"]),
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations"),
            dict(type="RandomFlip", prob=0.75, direction=["horizontal", "vertical", "diagonal"]),
            dict(type="RandomRotate", prob=0.5, degree=180),
            dict(type="GridDistortion", prob=0.5),
            dict(type="PackSegInputs"),
        ],
    ),
)
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=200)
optim_wrapper = dict(optimizer=dict(type="Adam", lr=2e-3))

val_evaluator = [dict(type="IoUMetric"), dict(type="ValidationLoss", loss=dict(type="DiceFocalLoss"))]
default_hooks = dict(checkpoint=dict(save_best="val/loss", rule="less"))
custom_hooks = [dict(type="EarlyStoppingHook", monitor="val/loss", rule="less", patience=20, min_delta=0)]
