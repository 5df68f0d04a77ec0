"""Makes int8 ONNX models from safetensors, so that a model needs neither PyTorch nor an exported copy."""
