"""A client's calls on evidence. A bundle is named by its run's id, or by its exported folder."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from chordal.client.session import Session
from chordal.engine.arguments import checked_text
from chordal.evidence.diff import Difference, compare
from chordal.evidence.explain import Explanation, explain
from chordal.evidence.export import export_bundle
from chordal.evidence.packing import bundle_of_packed, search_packs
from chordal.evidence.promote import PromotionRequest, promote, promotions_of
from chordal.evidence.sealing import any_bundle
from chordal.evidence.signatures import read_signer
from chordal.evidence.verify import Verification, verify_bundle
from chordal.history.conflicts import conflicts_of, open_conflicts
from chordal.history.sealed.bundle import Bundle, archive_path
from chordal.history.sealed.bundle import is_folder as is_folder
from chordal.history.sealed.format import MANIFEST, Damaged, Manifest, Promotion, SecondReceipt
from chordal.history.sealed.summary import set_evidence
from chordal.history.sealed.view import BundleView
from chordal_shared import identities
from chordal_shared.errors import NotFound, Unavailable
from chordal_shared.policy import load_policy
from chordal_shared.settings import Settings
from chordal_shared.store.store import Missing, Store

StrPath = str | os.PathLike[str]


def verify_folder(folder: StrPath, settings: Settings, keys: Iterable[StrPath] = ()) -> Verification:
    return verify_bundle(Bundle.in_folder(folder), _trusted(keys) or _trusted(settings.trusted_keys))


def verify_run(client: Session, run_id: str, keys: Iterable[StrPath] = ()) -> Verification:
    """Verifies a run's bundle, adds the conflicts reported since, and records the result in the ledger."""
    trusted = _trusted(keys)
    try:
        ledger = client.engine.ledger
    except Unavailable as error:
        return _verify_without_redis(client.settings, run_id, trusted, error)
    try:
        found = verify_bundle(bundle_of(client, run_id), trusted)
    except (Missing, Damaged) as error:
        found = Verification(archive_path(ledger.settings.namespace, run_id), run=run_id)
        found.add_problem(found.bundle, error.message.removeprefix(f"{found.bundle} "))
    for conflict in _second_receipts(client, run_id):
        found.add_conflict(conflict)
    set_evidence(ledger, [run_id], "verified" if found.intact else "finalized")
    return found


def export_run(
    client: Session, run_id: str, folder: StrPath, key: StrPath | None, key_id: str | None
) -> Manifest:
    signer, sign = read_signer(key, key_id and checked_text(key_id, "`key_id`")) if key else (None, None)
    bundle = bundle_of(client, run_id)
    manifest = replace(exported_manifest(client, bundle), signer=signer)
    return export_bundle(bundle, manifest, Path(folder), sign)


def exported_manifest(client: Session, bundle: Bundle) -> Manifest:
    """The bundle's manifest, with the conflicts and promotions recorded since it was sealed."""
    manifest = bundle.manifest
    promotions = promotions_of(bundle.store, manifest.namespace, manifest.run) if bundle.store else ()
    return replace(manifest, conflicts=_second_receipts(client, manifest.run), promotions=tuple(promotions))


def promote_output(
    client: Session, run_id: str, output: str, destination: StrPath, *, overwrite: bool, raw: bool
) -> Promotion:
    output = checked_text(output, "the output")
    target = checked_text(os.fspath(destination), "the destination")
    policy, checked = load_policy(client.settings), verify_run(client, run_id)
    request = PromotionRequest(output, target, overwrite, raw, client.by, client.engine.ledger.now())
    return promote(BundleView(bundle_of(client, run_id)), checked, policy, request)


def diff(client: Session, a: StrPath, b: StrPath) -> Difference:
    bundles = [Bundle.in_folder(one) if is_folder(one) else bundle_of(client, str(one)) for one in (a, b)]
    for bundle in bundles:
        bundle.require_intact()
    return compare(*map(BundleView, bundles))


def explain_folder(folder: StrPath, subject: str, *, is_output: bool) -> Explanation:
    view = BundleView.of_folder(folder)
    view.bundle.require_intact()
    return explain(view, subject, view.manifest.namespace, is_output=is_output)


def bundle_of(client: Session, run_id: str) -> Bundle:
    return any_bundle(client.engine, identities.check_run_id(run_id))


def _trusted(keys: Iterable[StrPath]) -> Mapping[str, bytes]:
    if not (entries := [os.fspath(key) for key in ([keys] if isinstance(keys, str | os.PathLike) else keys)]):
        return {}
    from chordal.language.document.signing import read_trusted_keys

    return read_trusted_keys(entries)


def _second_receipts(client: Session, run_id: str) -> tuple[SecondReceipt, ...]:
    ledger = client.engine.ledger
    found = (*open_conflicts(ledger, run_id), *conflicts_of(ledger, run_id))
    return tuple(
        dict.fromkeys(SecondReceipt(c.operation, c.attempt, c.key, c.holder, c.acknowledged) for c in found)
    )


def _verify_without_redis(
    settings: Settings, run_id: str, trusted: Mapping[str, bytes], cause: Unavailable
) -> Verification:
    if settings.store is None:
        raise cause
    store = Store(settings.store)
    try:
        bundle = Bundle.in_store(store, archive_path(settings.namespace, run_id))
    except Missing:
        if (packed := search_packs(store, settings.namespace, run_id)) is None:
            raise NotFound(f"the store has no bundle of run {run_id!r}, and {cause.message}") from None
        bundle = bundle_of_packed(packed)
    found = verify_bundle(bundle, trusted)
    if found.run not in (None, run_id):
        found.add_problem(MANIFEST, f"is of run {found.run!r}")
    found.notes.append(f"conflicts reported since sealing were not looked for: {cause.message}")
    return found
