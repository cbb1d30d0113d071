"""`chordal.list_files`: the files that match a pattern, each referred to where it lies."""

from typing import Any

from chordal_shared.errors import StepError
from chordal_shared.files.listing import find_files, whole_pattern
from chordal_shared.files.locations import is_url
from chordal_shared.files.reference import FileError
from chordal_shared.model.plan import Node
from chordal_shared.policy import EFFECT_DENIED, denied_effect, load_policy
from chordal_shared.steps.builtin import LIST_FILES
from chordal_shared.values import RETURN
from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.options import StepOptions, builtin_step, refuse_unused
from chordal_workers.attempt.context import AttemptContext


class ListingOptions(StepOptions):
    def check(self, node: Node) -> None:
        inputs = [port.name for port in node.inputs]
        refuse_unused(inputs, ("pattern", "under"))
        if "pattern" not in inputs or len(node.outputs) != 1:
            raise bad_input("it takes the input 'pattern', and has one output, of the type array<file>")


@builtin_step(LIST_FILES, ListingOptions)
def list_files(ctx: AttemptContext, pattern: str, under: str = "") -> Any:
    try:
        effect = "network" if is_url(whole_pattern(pattern, under)) else "files"
        if problem := denied_effect(ctx.plan_node, load_policy(ctx.settings), effect):
            raise StepError(f"node {ctx.node!r} {problem}", error_class="unauthorized", code=EFFECT_DENIED)
        files = [ctx.files.store.sign(ref).to_json() for ref in find_files(pattern, under)]
    except FileError as error:
        raise StepError(error.message, error_class=error.failure.error_class, code=error.code) from None
    return files if RETURN in ctx.outputs else dict.fromkeys(ctx.outputs or ["files"], files)
