from schemas.autodiff import AutodiffReply, StitchRequest
from service.jobs.autodiff import STITCH
from service.web.job_router import job_router

_HEADER = '<ir_version: 10, opset_import: ["" : 21]> '
_FORWARD = "main (float[n] x) => (float[n] y) { e = Exp(x)  y = Neg(e) }"
_BACKWARD = "main_bwd (float[n] dy, float[n] e) => (float[n] dx) { de = Neg(dy)  dx = Mul(de, e) }"

router = job_router(
    STITCH,
    summary="Make the tensors that a backward graph asks for obtainable",
    request=StitchRequest,
    reply=AutodiffReply,
    examples={
        "Recompute an internal tensor": {
            "fwdGraph": {"format": "text", "data": _HEADER + _FORWARD},
            "bwdGraph": {"format": "text", "data": _HEADER + _BACKWARD},
            "bwdGraphInfo": {
                "bwdGraphId": "main_bwd",
                "expectedInputs": [{"fwdId": "y", "type": "FwdGrad"}, {"fwdId": "e", "type": "Fwd"}],
                "expectedOutputs": [{"fwdId": "x", "type": "FwdGrad"}],
            },
            "stitchStrategy": "RecomputeMinimal",
            "graphFormat": "text",
        }
    },
)
