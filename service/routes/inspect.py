from schemas.inspect import InspectReply, InspectRequest
from service.examples import DENSE_LAYER
from service.jobs.inspect import INSPECT
from service.web.job_router import job_router

router = job_router(
    INSPECT,
    summary="List a model's graphs, tensors and unsupported operators",
    request=InspectRequest,
    reply=InspectReply,
    examples={"A dense layer": {"fwdGraph": DENSE_LAYER}},
)
