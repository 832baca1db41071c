"""python -m benchmarks.memory: measures the Budgeted stitcher and prints the tables as Markdown."""

import argparse

from benchmarks.memory import sections
from benchmarks.zoo import EXPORTERS, TIMED, Export

SECTIONS = {
    "saved": "Saved megabytes under the default budget",
    "peak": "Peak megabytes, with the ratio to the estimate",
    "planning": "Seconds to plan",
}
MODELS = ("bert", "gpt2", "llama", "vit", "resnet", "mobilenetv3", "convnext")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--models", nargs="+", choices=TIMED, default=MODELS)
    parser.add_argument("--exporter", choices=EXPORTERS, default=EXPORTERS[0])
    parser.add_argument("--repeats", type=int, default=4, help="each time is the best of so many")
    given = parser.parse_args()
    exports = [Export(name, exporter=given.exporter) for name in given.models]
    measure = {
        "saved": lambda: sections.saved(exports, given.repeats),
        "peak": lambda: sections.peak(exports),
        "planning": lambda: sections.planning(given.repeats),
    }
    for section in given.sections:
        print(f"### {SECTIONS[section]}\n\n{measure[section]()}", flush=True)


if __name__ == "__main__":
    main()
