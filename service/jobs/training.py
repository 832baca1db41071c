from schemas.training import TrainStepOptions
from service.jobs import Job, weights_for_target

TRAIN_STEP = Job("/train-step", "engine.jobs.train_step:train_step", TrainStepOptions, weights_read=weights_for_target)
