from schemas.autodiff import AutodiffReply, AutodiffRequest
from service.examples import DENSE_LAYER
from service.jobs.autodiff import AUTODIFF
from service.web.job_router import job_router

router = job_router(
    AUTODIFF,
    summary="Compile a graph's backward graph",
    request=AutodiffRequest,
    reply=AutodiffReply,
    examples={
        "Every gradient, as text": {"fwdGraph": DENSE_LAYER, "graphFormat": "text"},
        "One gradient, recomputing": {
            "fwdGraph": DENSE_LAYER,
            "gradsProvided": ["y"],
            "gradsRequired": ["w"],
            "stitchStrategy": "RecomputeAllNonInputs",
        },
    },
)
