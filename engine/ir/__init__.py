"""A thin form of ONNX graphs: nodes, types and symbolic shapes, read from and written to protobuf."""
