"""ONNX export: tracing a model into two graphs, verifying them and running them."""
