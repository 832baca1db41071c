from schemas.autodiff import AutodiffOptions, StitchOptions
from service.jobs import Job


def _runs_the_model(options: AutodiffOptions) -> bool:
    return options.verify is not None


AUTODIFF = Job("/autodiff", "engine.compiler:autodiff", AutodiffOptions, needs_weights=_runs_the_model)
STITCH = Job("/stitch", "engine.compiler:stitch", StitchOptions, graphs=("fwdGraph", "bwdGraph"))
