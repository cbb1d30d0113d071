"""Sealing finished runs into bundles, and all that is done with a bundle."""

from chordal.history.sealed.view import BundleView

__all__ = ["BundleView"]
