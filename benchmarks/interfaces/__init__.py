"""Each job in process, over HTTP and from the command line, at four sizes. docs/benchmarks.md has the figures."""
