from schemas.training import TrainStepOptions
from service.jobs import Job

TRAIN_STEP = Job("/train-step", "engine.training.step:train_step", TrainStepOptions)
