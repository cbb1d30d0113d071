"""Chordal on the peers' four workloads, through `Client`. Planning a new document is part of the time."""

from functools import cache

import workflows
from fleet import Fleet, result_of
from peers import common


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--fan", choices=["loop", "nodes", "non-idempotent"], default="loop")
    parser.add_argument("--no-store", action="store_true", help="leave finished runs unsealed in Redis")
    args = parser.parse_args()
    n = args.n or common.SIZES[args.workload]
    chain, nodes = cache(workflows.chain), cache(workflows.fan_of_nodes)
    # Writing the XML is the author's work, not the orchestrator's.
    chain(n), nodes(n)
    diamond = workflows.diamond()
    with Fleet(store=not args.no_store) as fleet:

        def fan(n):
            if args.fan == "nodes":
                return fleet.result(nodes(n))
            return fleet.result(
                workflows.fan_as_loop(n, idempotent=args.fan == "loop"), {"items": list(range(n))}
            )

        def diamonds(inputs):
            return [result_of(run) for run in [fleet.client.submit(diamond, {"x": x}) for x in inputs]]

        common.measure("chordal", args, lambda n: fleet.result(chain(n)), fan, diamonds)


if __name__ == "__main__":
    main()
