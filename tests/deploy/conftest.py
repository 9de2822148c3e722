import pytest
import torch
from torch import nn

from seafec.deploy import SegmenterInfo, export_onnx


@pytest.fixture(scope="session")
def brightest_band(tmp_path_factory):
    """Makes ONNX segmenters whose class is the index of a pixel's largest band, so that tests know the answer."""
    folder, made = tmp_path_factory.mktemp("models"), {}

    def make(bands=3, dtype="uint8", **fields):
        fields = {
            "classes": ["soil", "crop", "weed", "stone", "water"][:bands],
            "colours": [(0, 0, 0), (0, 255, 0), (255, 0, 0), (9, 9, 9), (0, 0, 255)][:bands],
            "mean": [100] * bands,
            "std": [64] * bands,
            "tile": 32,
            "dtype": dtype,
        } | fields
        if repr(fields) not in made:
            model = nn.Conv2d(bands, bands, 1, bias=False)
            nn.init.dirac_(model.weight)
            example, path = torch.randn(1, bands, 32, 32), folder / f"{len(made)}.onnx"
            made[repr(fields)] = export_onnx(model, example, path, info=SegmenterInfo(**fields))
        return made[repr(fields)]

    return make
