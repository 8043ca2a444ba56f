"""Tracing, quantizing and running ONNX models."""
