"""Why an operation ran or did not, worked out by the rules' own reading of its edges."""

from chordal.history.view import RunView
from chordal.history.view_snapshot import transaction_over
from chordal.rules.graph.joins import EdgeState, Readiness, evaluate, resolve_edges
from chordal.rules.graph_index import OperationRef
from chordal.rules.operations.halts import halt_over
from chordal_shared.model.lifecycle import CANCELLED, FAILED, SKIPPED, UNREACHED
from chordal_shared.model.operation_id import index_or_key
from chordal_shared.model.plan import Link
from chordal_shared.model.records import Operation

_MOST_EDGES = 5
_MOST_CAUSES = 10
_CLOSED = (EdgeState.NEGATIVE, EdgeState.BLOCKED)


class Explainer:
    """Gives the reasons in words. In an erased run no condition is said to have held or not."""

    def __init__(self, view: RunView) -> None:
        self._tx, self._erased = transaction_over(view), view.erased

    def why(self, ref: OperationRef, op: Operation | None) -> list[str]:
        if op is None:
            awaited = self._edges(ref, EdgeState.OPEN)
            return [f"it has not started: {edge}" for edge in awaited] or ["it has not started"]
        if op.state == UNREACHED:
            return self._why_unreached(ref)
        if op.state == CANCELLED:
            reason = "another branch won the join that it leads to" if op.lost_race else self._halt(ref)
            return [f"it was cancelled: {reason or 'what holds it was stopped'}"]
        if op.state == SKIPPED and not op.attempt and ref.node.guard:
            return [f"it was skipped: its guard {ref.node.guard.source} was false"]
        reasons = [f"it started because {self._why_started(ref)}"]
        if op.state == SKIPPED:
            reasons.append("it was skipped: it ran past its timeout, whose action is skip")
        if op.failure:
            reasons.append(f"it failed: {op.failure.code} {op.failure.message}")
        if op.chosen:
            cases = [case.condition for case in ref.node.cases if case.target == op.chosen]
            held = " or ".join(case.source if case else "no case" for case in cases)
            reasons.append(f"it chose {op.chosen}: {held} held")
        return reasons

    def _why_started(self, ref: OperationRef) -> str:
        scope = ref.scope
        if scope.owner and scope.kind != "graph":
            return {
                "iteration": f"the loop {scope.owner.id} reached item {index_or_key(scope.label)!r}",
                "undo": f"{scope.owner.id} had to be undone",
                "call": f"{scope.owner.id} called it",
            }[scope.kind]
        return ", and ".join(self._edges(ref, EdgeState.SATISFIED)) or "nothing comes before it"

    def _why_unreached(self, ref: OperationRef) -> list[str]:
        """Follows unreached nodes back to the first that has a reason of its own."""
        if not ref.node.flows and ref.node.owners:
            return [f"no iteration of {' or '.join(ref.node.owners)} ran it with success"]
        if not ref.node.flows:
            return ["it runs only to undo another node"]
        reasons, subject = list[str](), "it"
        while True:
            closed = self._links(ref, *_CLOSED)
            if (halt := self._halt(ref)) and (
                not closed or evaluate(self._tx, ref).readiness is not Readiness.UNREACHABLE
            ):
                return [*reasons, f"{subject} was never reached: {halt}"]
            causes = "; ".join(self._edges(ref, *_CLOSED)) or "no path leads to it"
            last = f"{subject} was never reached: {causes}"
            earlier = (ref.scope.ref(link.source) for link, _ in closed)
            source = next((one for one in earlier if self._state(one) == UNREACHED and one.node.flows), None)
            if source is None:
                return [*reasons, last]
            reasons += [last] * (len(reasons) < _MOST_CAUSES)
            ref, subject = source, source.id

    def _state(self, ref: OperationRef) -> str | None:
        op = self._tx.read(ref.id)
        return op.state if op else None

    def _links(self, ref: OperationRef, *wanted: EdgeState) -> list[tuple[Link, EdgeState]]:
        return [
            (link, edge)
            for link, edge in resolve_edges(self._tx, ref, ref.node.links)[0]
            if edge in wanted or (self._erased and link.condition)
        ]

    def _edges(self, ref: OperationRef, *wanted: EdgeState) -> list[str]:
        reasons = list(dict.fromkeys(self._describe_edge(ref, *link) for link in self._links(ref, *wanted)))
        more = len(reasons) - _MOST_EDGES
        return [*reasons[:_MOST_EDGES], f"{more:,} more"] if more > 0 else reasons

    def _describe_edge(self, ref: OperationRef, link: Link, edge: EdgeState) -> str:
        name = ref.scope.prefix + link.source
        source = self._tx.read(name)
        if source is None or edge is EdgeState.OPEN:
            return f"it waits for {name}"
        if source.state == UNREACHED:
            return f"{name} was never reached"
        if source.lost_race:
            return f"{name} lost the race to a join"
        if source.chosen and (link.kind == "case" or source.chosen != ref.node.id):
            return f"{name} chose {source.chosen}"
        ended = f"{name} {'was ' * (source.state in (SKIPPED, CANCELLED))}{source.state.lower()}"
        fits = link.kind == "dependency" or (link.kind == "error") == (source.state == FAILED)
        if link.condition is None or not fits:
            return ended + ", so there was no failure to handle" * (link.kind == "error" and not fits)
        result = "held" if edge is EdgeState.SATISFIED else "was false"
        if self._erased:
            result = "read values that are erased"
        return f"{ended} and the condition {link.condition.source} {result}"

    def _halt(self, ref: OperationRef) -> str | None:
        self._tx.preload([around.scope.halt_field for around in ref.outwards() if around.scope.halt_field])
        halt = halt_over(self._tx, ref)
        if halt is None:
            return None
        if halt.kind == "cancelled":
            return f"{halt.by} cancelled the run" + (f" ({halt.reason})" if halt.reason else "")
        if halt.operation:
            return f"nothing more was started after {halt.operation} failed"
        return "what holds it ran past its timeout" if halt.kind == "timeout" else "another branch won a join"
