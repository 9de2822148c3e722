"""From a trained model to the field: export, and prediction on whole images."""

from seafec.deploy.classify import ClassifierInfo
from seafec.deploy.export import ExportError, export_onnx
from seafec.deploy.info import SegmenterInfo
from seafec.deploy.runtime import OnnxModel
from seafec.deploy.tiling import predict_tiled

__all__ = ["ClassifierInfo", "ExportError", "OnnxModel", "SegmenterInfo", "export_onnx", "predict_tiled"]
