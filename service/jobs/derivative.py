from schemas.derivative import DerivativeOptions
from service.jobs import Job
from service.jobs.autodiff import weights_read

DERIVATIVE = Job("/derivative", "engine.jobs.derivative:derivative", DerivativeOptions, weights_read=weights_read)
