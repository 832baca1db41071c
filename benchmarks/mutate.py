"""Damaged models must never give a 5xx, a crash or a hang: `python -m benchmarks.mutate [COUNT] [SEED]`."""

import json
import sys
from collections import Counter, defaultdict

import httpx

from tests.servers import serving
from tests.service.mutations import mutations


def main(count: int = 10_000, seed: int = 0) -> None:
    outcomes: Counter[str] = Counter()
    slowest = 0.0
    with serving(max_seconds=10) as server, httpx.Client(base_url=server.url, timeout=60) as client:
        for index, graph in enumerate(mutations(count, seed)):
            response = client.post("/autodiff", json={"fwdGraph": graph}, headers={"x-request-id": str(index)})
            outcomes[f"{response.status_code} {response.json().get('code', '')}"] += 1
            slowest = max(slowest, response.elapsed.total_seconds())
        log = [json.loads(line) for line in server.log.read_text().splitlines() if line.startswith("{")]

    failures = defaultdict(list)
    for line in log:
        if line.get("status", 0) >= 500 or line.get("code") in ("graph_crashed", "memory_limit"):
            place = line.get("traceback", "").rpartition("  File ")[2].partition("\n")[0]
            failures[place or line["code"]].append(line)
    for place, lines in failures.items():
        print(f"{place}\nmutations {[line['requestId'] for line in lines[:8]]}, {len(lines)} in all")
        print(lines[0].get("traceback", "")[-900:])
    print(dict(sorted(outcomes.items())), f"slowest: {slowest:.2f} s")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
