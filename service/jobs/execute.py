from schemas.execute import ExecuteOptions
from service.jobs import Job, all_weights

EXECUTE = Job("/execute", "engine.jobs.execute:execute", ExecuteOptions, weights_read=all_weights)
