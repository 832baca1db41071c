"""Each module here exposes a `command`, and imports what is slow inside it, so that --help is quick."""
