"""The jobs, each as a request's fields and as a command's options."""

from typing import Any, NamedTuple

from service.jobs import Job
from service.jobs.autodiff import AUTODIFF
from service.jobs.derivative import DERIVATIVE
from service.jobs.inspect import INSPECT
from service.jobs.training import TRAIN_STEP


class Request(NamedTuple):
    job: Job
    fields: dict[str, Any] = {}
    options: str = ""
    shipped: bool = False

    def also(self, options: str, **fields: Any) -> "Request":
        return self._replace(fields=self.fields | fields, options=f"{self.options} {options}")

    def sized(self) -> "Request":
        return self.also("--dim batch=1 --dim tokens=8", dims={"batch": 1, "tokens": 8})


_GRADIENT = Request(AUTODIFF)
_TRAIN = Request(TRAIN_STEP, {"optimizer": {"type": "adamw"}})
_STEP = _TRAIN.also("--loss causalLm", loss={"type": "causalLm"})
_FULL = _STEP.also("--wrt *", gradsRequired=["*"])
_LORA = _STEP.also("--lora *_proj", adapters={"modules": ["*_proj"]})


def _derivative(kind: str, wrt: str) -> Request:
    return Request(DERIVATIVE).also(f"--kind {kind} --wrt {wrt}", kind=kind, wrt=[wrt]).sized()


def _for(target: str) -> Request:
    return _GRADIENT.sized().also(f"--target {target}", target=target)


REQUESTS = {
    "autodiff": _GRADIENT,
    "autodiff, `onnxruntime`": _for("onnxruntime"),
    "autodiff, `static`": _for("static"),
    "autodiff, `ipu`": _for("ipu"),
    "autodiff, `verify`": _GRADIENT.sized().also("--wrt layers.0.* --verify", gradsRequired=["layers.0.*"], verify={}),
    "inspect": Request(INSPECT),
    "step, every weight": _FULL,
    "step, two losses": _TRAIN.also(
        "--wrt * --loss mse --loss l1", gradsRequired=["*"], loss=[{"type": "mse"}, {"type": "l1"}]
    ),
    "step, `accumulate`": _FULL.also("--accumulate 4", accumulate=4),
    "step, `budget`": _FULL.sized().also("--extra-flops 0.1", stitchStrategy="Budgeted", budget={"extraFlops": 0.1}),
    "step, `phases`": _FULL.sized().also("--phase-bytes 100MB", phases={"maxBytes": 100_000_000}),
    "step, `static`": _FULL.sized().also("--target static", target="static"),
    "step, `bfloat16`": _FULL.also("--precision bfloat16", precision="bfloat16"),
    "step, adapters": _LORA,
    "step, adapters, `int8`": _LORA.also("--precision int8", precision="int8"),
    "step, adapters, 4-bit model": _LORA._replace(shipped=True),
    "step, adapters, 4-bit model, `int8`": _LORA._replace(shipped=True).also("--precision int8", precision="int8"),
    "inspect, 4-bit model": Request(INSPECT, shipped=True),
    "jvp": _derivative("jvp", "*.weight"),
    "hvp": _derivative("hvp", "*.weight"),
    "jacobian": _derivative("jacobian", "embedded"),
    "hessian": _derivative("hessian", "embedded"),
    "laplacian": _derivative("laplacian", "embedded"),
    "jacobian per sample": _derivative("jacobian", "*norm.weight").also("--per-sample", perSample=True),
}
