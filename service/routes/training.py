from schemas.training import TrainStepReply, TrainStepRequest
from service.examples import DENSE_LAYER
from service.jobs.training import TRAIN_STEP
from service.web.job_router import job_router

router = job_router(
    TRAIN_STEP,
    summary="Compile forward, loss, backward and update into one model",
    request=TrainStepRequest,
    reply=TrainStepReply,
    examples={
        "Regression with momentum": {
            "fwdGraph": DENSE_LAYER,
            "gradsRequired": ["w"],
            "loss": {"type": "mse", "output": "y"},
            "optimizer": {"type": "sgd", "learningRate": 0.1, "momentum": 0.9},
            "graphFormat": "text",
        }
    },
)
