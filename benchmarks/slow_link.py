"""Run a command as two ranks, on two local hosts that a rate-limited link joins. Needs root and iproute2."""

import argparse
import os
import subprocess

from tests.support.namespaces import two_hosts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rate", help="such as 400mbit")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    with two_hosts(args.rate) as hosts:
        shared = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
        environment = os.environ | shared | {"OMP_NUM_THREADS": "1"}
        ranks = [
            subprocess.Popen(host.command(*args.command), env=environment | {"RANK": str(rank)})
            for rank, host in enumerate(hosts)
        ]
        raise SystemExit(any(rank.wait(timeout=3600) for rank in ranks))


if __name__ == "__main__":
    main()
