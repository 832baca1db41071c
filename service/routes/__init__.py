"""Each module here exposes a `router`. They load in the front process, so they import no engine code."""
