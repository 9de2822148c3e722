# The SEAFEC paper's segmenter: DeepLabV3 on ResNet-50, with SEAFEC in the ASPP branches.
_base_ = "./field_photos.py"

model = dict(
    type="SEAFECEncoderDecoder",
    patch=dict(layer="seafec", targets="aspp", weights="keep", alpha=0.4, scales=(3, 5, 9)),
    data_preprocessor=dict(size=(480, 480)),
    backbone=dict(
        type="ResNet",
        depth=50,
        strides=(1, 2, 1, 1),
        dilations=(1, 1, 2, 4),
        contract_dilation=True,
        norm_cfg=dict(type="SyncBN"),
        init_cfg=dict(type="Pretrained", checkpoint="torchvision://resnet50"),
    ),
    # 256 channels, as in the paper's model. MMSegmentation's own configs have 512.
    decode_head=dict(
        type="ASPPHead",
        in_channels=2048,
        channels=256,
        dilations=(1, 12, 24, 36),
        num_classes=3,
        norm_cfg=dict(type="SyncBN"),
    ),
    test_cfg=dict(mode="slide", crop_size=(480, 480), stride=(360, 360)),
)

train_dataloader = dict(
    batch_size=8,
    drop_last=True,  # the head's image pooling cannot normalise a batch of one
    dataset=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations"),
            dict(type="Rescale", ratio=(0.5, 2.0)),
            dict(type="RandomCrop", crop_size=(480, 480)),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackSegInputs"),
        ]
    ),
)
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=500)
optim_wrapper = dict(optimizer=dict(type="SGD", lr=1e-3, momentum=0.9, weight_decay=1e-4))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=20),
    dict(type="PolyLR", power=0.9, convert_to_iter_based=True),
]
val_evaluator = [dict(type="IoUMetric")]
