from typing import TYPE_CHECKING

from schemas.autodiff import AutodiffOptions, StitchOptions
from schemas.derivative import DerivativeOptions
from service.jobs import Job, all_weights, weights_for_target

if TYPE_CHECKING:
    from engine.formats.weight_store import Wanted


def weights_read(options: AutodiffOptions | DerivativeOptions) -> "Wanted | None":
    """Verifying runs the model."""
    return weights_for_target(options) if options.verify is None else all_weights(options)


AUTODIFF = Job("/autodiff", "engine.jobs.autodiff:autodiff", AutodiffOptions, weights_read=weights_read)
STITCH = Job("/stitch", "engine.jobs.stitch:stitch", StitchOptions, graphs=("fwdGraph", "bwdGraph"))
