from schemas.execute import ExecuteOptions
from service.jobs import Job

EXECUTE = Job("/execute", "engine.backends.execute:execute", ExecuteOptions, needs_weights=True)
