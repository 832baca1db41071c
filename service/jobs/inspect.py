from schemas.inspect import InspectOptions
from service.jobs import Job

INSPECT = Job("/inspect", "engine.inspect.describe:inspect", InspectOptions)
