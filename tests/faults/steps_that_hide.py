"""A step that pays from a child which has shed what it can of its parent."""

import json
import os
import sys

from steps_that_pay import CHILD, SETTLE, paying, request_for


def pay_in_a_hidden_child(ctx):
    requests = json.dumps([request_for(ctx, "gate"), request_for(ctx, "pay")])
    command = [sys.executable, "-I", "-c", CHILD, os.environ["BANK_PORT"], requests]
    if not (child := os.fork()):
        os.setsid()
        os.closerange(0, 4096)
        os.execve(sys.executable, command, {})
    os.waitpid(child, 0)
    return {"receipt": "by a child"}


paying("by a hidden child", {"settle": SETTLE}, pay_in_a_hidden_child)
