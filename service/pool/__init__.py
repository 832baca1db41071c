"""Work runs in warm, killable processes: ONNX's native calls can hang or crash, and hold the GIL."""
