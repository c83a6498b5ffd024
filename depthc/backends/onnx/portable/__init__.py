"""Lowers stages to the ONNX that TensorRT reads: opset 17, standard ops, int32 inputs."""
