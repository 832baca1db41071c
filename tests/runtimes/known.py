"""The runs of the matrix that fail, each with the reason why no form of the graph can pass."""

KNOWN = {
    ("rule/layout/Range-1/rankless", "onnx", "tract", "pair"): (
        "The gradient has the rank of an input that declares none. Only a tensor of unknown rank or a vector of sizes "
        "can bring that to the backward graph, and tract takes neither."
    ),
}


def known_fault(subject, target, runtime, form):
    return (subject, target, runtime, form) in KNOWN
