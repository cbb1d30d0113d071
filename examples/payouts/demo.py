"""Pays 200 sellers, kills a worker with payments in flight, and then checks the bank's own records."""

import os
import signal
import sys
import tempfile
import threading
from collections import Counter
from datetime import date
from pathlib import Path

import psutil
from bank import Bank
from payouts import SELLERS, payouts

from chordal import ChordalError, Client, Run
from chordal.local.stack import LocalStack
from chordal_shared.settings import Settings, load_settings

HERE = Path(__file__).resolve().parent
SLOTS = 4
KILL_AFTER = 80
PATIENCE = 120
MEANINGS = {
    ("committed", False): "Committed          the bank has it, so it is not sent again",
    ("absent", False): "Absent, not final  the old request could still land, so ask again",
    ("absent", True): "Absent, final      it can no longer land, so it is sent again",
}


def main() -> int:
    with Bank(stall_after=KILL_AFTER, stalls=SLOTS) as bank, tempfile.TemporaryDirectory() as home:
        threading.Thread(target=bank.serve_forever, daemon=True).start()
        os.environ["BANK_URL"] = bank.url
        settings = Settings(home=home, lease=2, start_method=load_settings().start_method)
        with LocalStack(settings) as stack, Client(settings=stack.settings) as client:
            run = pay_and_kill(stack, client, bank)
            status = run.wait(PATIENCE)
            show_verdicts(run)
        bank.shutdown()
    print(f"\nThe run {'is' if status.outcome == 'held' else 'has'} {status.outcome}: {status.outputs}")
    for error in status.errors:
        print(f"  {error['code']}  {error['operation']}: {error['message']}")
    return 0 if audit(bank) and status.outcome == "succeeded" else 1


def pay_and_kill(stack: LocalStack, client: Client, bank: Bank) -> Run:
    print(f"Paying {SELLERS} sellers through a bank that does not deduplicate.")
    if method := stack.settings.start_method:
        print(f"The workers' slots are started by {method}.")
    guard = stack.start_workers([str(HERE / "payouts.py")], SLOTS)
    run = client.submit(payouts, {"day": date(2027, 1, 2)}, run_id="payouts-2027-01-02")
    if not bank.stalled.wait(PATIENCE):
        stack.check()
        raise TimeoutError(f"the payments did not get under way: {run.status().errors}")
    print(f"{KILL_AFTER} are paid, and {SLOTS} more are in flight with no answer from the bank.")
    (worker,) = psutil.Process(guard.pid).children()
    os.killpg(worker.pid, signal.SIGKILL)
    print(f"Sent SIGKILL to the worker's process group, {worker.pid}. Starting another worker.")
    stack.start_workers([str(HERE / "payouts.py")], SLOTS)
    return run


def show_verdicts(run: Run) -> None:
    print("\nThe reconciler asked the bank about each payment that was in flight:")
    verdicts = [event for event in run.trace() if event.get("event") == "verdict"]
    lines = [(event["operation"], event["verdict"], event.get("final", False)) for event in verdicts]
    for operation, verdict, final in sorted(dict.fromkeys(lines), key=lambda line: line[0]):
        print(f"  {operation:27} {MEANINGS.get((verdict, final), verdict)}")


def audit(bank: Bank) -> bool:
    times_paid = Counter(payment["to"] for payment in bank.payments)
    twice = sum(count > 1 for count in times_paid.values())
    print("\nBy the bank's own records:")
    print(f"  payments made:        {len(bank.payments)}")
    print(f"  sellers paid twice:   {twice}")
    print(f"  sellers never paid:   {SELLERS - len(times_paid)}")
    return len(bank.payments) == len(times_paid) == SELLERS


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    try:
        sys.exit(main())
    except (ChordalError, TimeoutError) as error:
        sys.exit(f"The demo failed: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
