"""`python -m chordal_workers`, which `chordal worker` becomes."""

import argparse
import os
import sys

from chordal_shared.errors import ChordalError
from chordal_shared.garbage import collect_rarely


def main() -> int:
    collect_rarely()
    from chordal_shared.settings import load_settings
    from chordal_workers.runtime.main import serve

    parser = argparse.ArgumentParser(prog="chordal_workers")
    parser.add_argument("--steps", action="append", default=[])
    parser.add_argument("-c", "--concurrency", type=int, default=os.cpu_count() or 1)
    parser.add_argument("-Q", "--queue", action="append", default=[])
    arguments = parser.parse_args()
    queues = tuple(dict.fromkeys(name for given in arguments.queue for name in given.split(",")))
    try:
        return serve(load_settings(), arguments.steps, arguments.concurrency, queues or ("default",))
    except ChordalError as error:
        print(f"{error.code}  {error.message}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
