"""The `tensorrt` backend, for TensorRT 10.15 and later, 11, and TensorRT-RTX."""
