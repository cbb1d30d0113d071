"""The command that hands a store to a new ledger."""

from chordal.cli.options import fleet_command, open_client, required_reason_option
from chordal.cli.output import plural, show
from chordal.engine.arguments import require_reason
from chordal.evidence.reinstate import reinstate_runs
from chordal.history import audit
from chordal.rules.effects.senders import restored_slot
from chordal_shared.ledger import slots


@fleet_command
@required_reason_option
def adopt(reason: str) -> None:
    """Hand CHORDAL_STORE, for this namespace, to this ledger from one that is gone for good.

    The old ledger's workers and clients are refused from then on. Its finished runs become this ledger's.
    """
    require_reason(reason)
    client = open_client()
    engine, ledger = client.engine, client.engine.ledger
    displaced = engine.store.adopt()
    if displaced:
        audit.record(write := ledger.write(), "adopt", client.by, subject=", ".join(displaced), reason=reason)
        ledger.apply_anyway(write)
    count = reinstate_runs(engine)
    is_unattested = bool(ledger.epoch) and slots.gone_at(ledger, restored_slot(ledger.epoch)) is None
    instead = f", and no longer to {', '.join(displaced)}" if displaced else ""
    text = (
        f"In namespace {ledger.settings.namespace!r} the store belongs to ledger {ledger.fleet_id}{instead}."
        f"\n{plural(count, 'finished run')} taken over from the store's bundles."
    )
    if is_unattested:
        text += (
            "\nThis ledger does not know which effects the old one sent, so a run with a chosen id probes or "
            "holds each effect. Submit the unfinished runs again, and then run "
            "`chordal attest --restore --reason TEXT`."
        )
    report = {"ledger": ledger.fleet_id, "displaced": displaced, "runs": count}
    show({**report, "awaits_attestation": is_unattested}, text)
