"""python -m benchmarks.runtimes: the whole matrix of runtime by target by form, as Markdown. Any fault fails it."""

import argparse
import sys
from collections import Counter
from contextlib import ExitStack, closing
from fnmatch import fnmatch
from pathlib import Path

from tests.runtimes.matrix import FORMS, NOT_JUDGED, OPEN_SIZES, PROMISED, RIGHT, Trial
from tests.runtimes.runtime import PACKAGES, Runtime
from tests.runtimes.subjects import all_subjects

COLUMNS = (RIGHT, "wrong", "refused", OPEN_SIZES, NOT_JUDGED)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.runtimes", description=__doc__)
    add = parser.add_argument
    add("subjects", nargs="*", default=["*"], help="patterns such as 'export/*' or 'rule/conv/*/dynamic'")
    add("--targets", nargs="+", choices=PROMISED, default=PROMISED)
    add("--runtimes", nargs="+", choices=PACKAGES, default=PACKAGES)
    add("--forms", nargs="+", choices=FORMS, default=FORMS)
    add("--cache", type=Path, help="a folder that remembers each run, so that only graphs that changed run again")
    return parser.parse_args()


def main() -> int:
    args = arguments()
    if args.cache:
        args.cache.mkdir(parents=True, exist_ok=True)
    rows = {(target, name): Counter() for target in args.targets for name in PROMISED[target] if name in args.runtimes}
    faults = 0
    with ExitStack() as stack:
        runtimes = {name: stack.enter_context(closing(Runtime(name, args.cache))) for name in args.runtimes}
        for subject_name, load in all_subjects().items():
            if not any(fnmatch(subject_name, pattern) for pattern in args.subjects):
                continue
            subject = load()
            trials = {target: Trial(subject, target) for target in args.targets}
            for (target, name), counts in rows.items():
                for form in args.forms:
                    verdict = trials[target].verdict(runtimes[name], form)
                    counts[next(filter(verdict.startswith, COLUMNS))] += 1
                    if verdict.startswith(("wrong", "refused")):
                        faults += 1
                        print(subject_name, target, name, form, verdict, file=sys.stderr, flush=True)
    print(f"| target | runtime | {' | '.join(COLUMNS)} |\n| --- | --- |{' ---: |' * len(COLUMNS)}")
    for (target, name), counts in rows.items():
        print(f"| `{target}` | {name} | {' | '.join(str(counts[column]) for column in COLUMNS)} |")
    return min(faults, 1)


if __name__ == "__main__":
    sys.exit(main())
