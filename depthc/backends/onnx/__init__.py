"""Lowers a Program to one ONNX model for ONNX Runtime."""
