"""The one exporter, which serves ONNX Runtime and TensorRT."""
