"""Every field of a run's hash in Redis, and of the hash that the whole fleet shares.

A field's first character says what it is:

    (any other)   an `Operation`, under its operation id
    @             another record, count or list of the run
    =             a tally, which the commit keeps up to date and progress reports read
    !             a field of the fleet's shared hash, which a rule reads and writes as if it were the run's

Every value is JSON. A list keeps its length under its own name, and its items under `item_field`. A
constant that ends in a colon is a prefix, and its comment begins with what follows it. An "attempt id" is
the id of a loop or subworkflow together with its attempt. Sealed bundles hold these names, so none changes.
"""

# The run as a whole.
HEAD = "@head"  # `Head`: what it was submitted with
RESULT = "@result"  # `RunResult`, once it has ended
PAUSE = "@pause"  # true while it is paused
BUDGET = "@budget"  # the most that it may spend of each unit
SPENT = "@spent"  # what its family's steps have charged of each unit, as `ledger/sums.lua` keeps it
OUT_OF_BUDGET = "@out-of-budget"  # present while its budget is spent; true unless a person has paused it too
ERRORS = "@errors"  # list of `Error`
REPEATED_ERRORS = "=repeated_errors"  # how many of them only pass on an error from inside an item
ABANDONED = "@abandoned"  # true if a rule raised while it was stopping, so that its graph cannot close
RESTORED = "@restored"  # true if it stopped early after a restore, and may have effects that it has forgotten
FAILED_ITEMS = "=failed_items"  # how many iterations have failed without failing their loop
TALLIES = ("total", "done", "failed", "ready", "running", "waiting", "held", "chores")
"""For `tally_field`. All count operations, except the last, which counts the follow-ups still to be done."""

# Graphs, loops and waits.
HALT = "@halt:"  # attempt id, empty for the run: the `Halt` that keeps anything new from starting there
JOIN_ARRIVALS = "@join:"  # operation: how many of its sources have settled
TERMINALS_SETTLED = "@settled:"  # scope prefix: how many of that graph's terminal nodes have settled
ITERATIONS_STARTED = "@started:"  # attempt id: how many sequences of iterations the loop has started
ITERATIONS_ENDED = "@iterated:"  # attempt id: how many of them are over
ITERATIONS_FAILED = "@failures:"  # attempt id: how many items have failed, in a loop that limits that
ITEMS_FOLLOWED = "@followed:"  # attempt id: how many iterations have ended, and not ended their sequence
ITEMS_FAILED = "@items-failed:"  # attempt id: how many iterations have ended with a body that failed
ITEMS_CANCELLED = "@items-cancelled:"  # attempt id: how many have ended with one that was cancelled
FAILED_ITEMS_WITHIN = "@failed-items:"  # operation: its share of FAILED_ITEMS, which a retry takes back
SIGNAL = "@signal:"  # event name: its first `Signal`
ARTIFACT_WRITER = "@writer:"  # digest of an address: the last operation that was to write there
LATEST_WITH_KEY = "@round:"  # stable id: its last claimed operation, in a loop or subworkflow with retries
LATEST_COVER = "@cover:"  # stable id of a subworkflow there, with a compensator: its last success

# Counts that show when a wide join is worth evaluating. Each is followed by the join's operation id.
ERROR_EDGES_TAKEN = "@fired:"  # sources whose error edge may lead to it
HANDLER_SOURCES_SETTLED = "@informed:"  # sources that reach a handler by other means than an error edge
NEEDED_SOURCES_SETTLED = "@needed:"  # sources without which it cannot start
OTHER_SOURCES_SETTLED = "@consulted:"  # sources that it only reads, or that reach it by a case
EDGES_FOR = "@for:"  # forward edges that may count towards its quorum
EDGES_AGAINST = "@against:"  # forward edges that cannot

# Compensation.
UNDO_LIST = "@undo:"  # scope prefix: list of that graph's operations that may need undoing, oldest first
COMPENSATION = "@unwinding:"  # scope prefix, or a wave's member: how far that walk of an undo list has come
WAVE_MEMBERS_ENDED = "@unwound:"  # the same: how many members of that walk's waves have ended
UNDONE = "@undone"  # absent until a compensator has run; then whether all of them have succeeded
NOT_UNDONE = "@not-undone"  # true once something that a compensator covers has been found still in place
COVERED = "@covered"  # list of the operations that a compensator covers and may not undo
COVERED_EARLIER = "@covered-earlier"  # the covered effects that earlier members of the family left in place
SPENT_KEYS = "@spent-keys:"  # operation: one inside it that was undone, whose key a retry would send again

# What a resume or a fork is given when it is created.
INHERITED = "@inherited"  # written first, so its presence shows that nothing staged since has expired
PRIOR_RESULT = "@past:"  # stable id: `PriorResult`, all that the family knows of the operation
DUPLICATES = "@twins:"  # digest of a request: the operations whose effects look like it
PRIOR_CALLS = "@calls:"  # stable id: that step's calls whose effects exist, or may
EFFECT_ITEMS = "@guarded:"  # stable id of a `forEach`: its items that have had an effect

# What it works out as it goes.
MEMBER_BEFORE = "@before:"  # operation: the latest member of the family that made work before it
MEMBER_AFTER = "@after:"  # operation: the same, counting its own work
PASSED_OVER = "@passed-over:"  # operation: true if a branch, a condition or a race left it out
TAKEN_BY = "@taken:"  # stable id: the operation of this run that last took over its prior result
ANSWERS_GIVEN = "@given:"  # a call's stable id: the positions of its prior answers that have been used
DIVERGED = "@strayed:"  # a step's id: its calls have had other answers than those that led to its effects

# A replay.
RECORDED = "@recorded:"  # operation: `Recorded`, how it ended in the source run
SOURCE_HALT = "@source-halt"  # the `Halt` of the source run
PARKED = "@parked"  # list of the operations that the source run never finished
FAILING = "@failing"  # list of the operations whose recorded failure waits until the rest have been replayed

# The fleet.
SHARED_MARK = "!"
FAMILY = "!family:"  # first run's id: the family's members, oldest first; absent until it has a second
ALLOWANCE = "!limit:"  # digest of a limit's name and key: its `Allowance`


def permit_field(allowance: str, run_id: str, operation: str, fence: int, attempt: int) -> str:
    """Holds a `Permit`. `allowance` is the field of the allowance that it is asked from."""
    return f"{allowance}\n{run_id}\n{operation}\n{fence}\n{attempt}"


def allowance_of(permit: str) -> str:
    return permit.partition("\n")[0]


def is_permit_for(permit: str, attempt: int) -> bool:
    return permit.endswith(f"\n{attempt}")


def holder_of(permit: str) -> tuple[str, str]:
    """Its run and its operation."""
    _, run_id, rest = permit.split("\n", 2)
    return run_id, rest.rsplit("\n", 2)[0]


def owed_field(run_id: str, operation: str, attempt: int) -> str:
    """Present while an attempt that is known to have committed may still report so itself."""
    return f"!owed:{run_id}\n{operation}\n{attempt}"


def waiters_field(topic: str) -> str:
    """Lists the operations that wait for a signal, for a node to settle, or for the run to be resumed."""
    # The bracket keeps a topic that ends in ":1" apart from an item of another topic's list.
    return f"@waiters[{topic}]"


def tally_field(name: str) -> str:
    return "=" + name


def item_field(list_field: str, position: int) -> str:
    """Holds one item of a list. Positions start at 1."""
    return f"{list_field}:{position}"


def is_operation(field: str) -> bool:
    return field[0] not in "@=!"
