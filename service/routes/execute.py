from schemas.execute import ExecuteReply, ExecuteRequest
from service.examples import DENSE_LAYER
from service.jobs.execute import EXECUTE
from service.web.job_router import job_router

router = job_router(
    EXECUTE,
    summary="Run a graph and its backward graph on a backend",
    request=ExecuteRequest,
    reply=ExecuteReply,
    examples={
        "On the simulator, with an anchor": {
            "fwdGraph": DENSE_LAYER,
            "inputs": {"x": [[0.5, -1, 2]], "w": [[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]]},
            "grads": {"y": {"dtype": "float32", "shape": [1, 2], "data": [1, 1]}},
            "anchors": ["h"],
        }
    },
)
