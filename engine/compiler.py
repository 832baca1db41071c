"""The entry points for /autodiff and /stitch, which the routes and the command line share.

What only some requests need is imported when asked for: the command line starts anew for each.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from onnx import ModelProto

from engine.compilation import Reply
from engine.context import Context
from engine.pipeline import compile_gradient, stitch_given, write_reply
from schemas.autodiff import AutodiffOptions, StitchOptions


@contextmanager
def collector_paused() -> Iterator[None]:
    """A compilation makes many objects and few cycles, so Python's collector would walk them in vain."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def autodiff(source: ModelProto, options: AutodiffOptions, context: Context) -> Reply:
    if options.verify is None:
        return compile_for_target(source, options, context)
    from engine.backends.verify import compile_and_verify

    return compile_and_verify(source, options, context, compile_for_target)


@collector_paused()
def compile_for_target(source: ModelProto, options: AutodiffOptions, context: Context) -> Reply:
    if options.target == "onnx":
        return write_reply(compile_gradient(source, options, context), options, context)
    from engine.passes.ipu import compile_for_ipu

    return compile_for_ipu(source, options, context)


@collector_paused()
def stitch(source: ModelProto, backward: ModelProto, options: StitchOptions, context: Context) -> Reply:
    return write_reply(stitch_given(source, backward, options, context), options, context)
