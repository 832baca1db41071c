"""The page at `/`. It is one response, because with a token a browser could fetch nothing more."""

import hashlib
import html
from base64 import b64encode
from functools import cache
from importlib.resources import files
from string import Template

EXAMPLES = {
    "dense": "Two dense layers",
    "attention": "Self-attention",
    "convolution": "A small convolutional network",
    "branch": "A branch and a function",
}


@cache
def page() -> tuple[str, str]:
    """The HTML, and the Content-Security-Policy that lets only its own style and script apply."""
    folder = files(__name__)
    style, script, skeleton = ((folder / name).read_text("utf-8") for name in ("page.css", "page.js", "page.html"))
    examples = "".join(
        f'<option value="{model.name}" data-model="{html.escape(model.read_text("utf-8"))}">{title}</option>'
        for name, title in EXAMPLES.items()
        for model in [folder / "examples" / f"{name}.onnxtxt"]
    )
    policy = (
        f"default-src 'none'; connect-src 'self'; img-src blob: data:; style-src {_digest(style)}; "
        f"script-src {_digest(script)}; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return Template(skeleton).substitute(style=style, script=script, examples=examples), policy


def _digest(text: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
