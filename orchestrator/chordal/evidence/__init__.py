"""Sealing ended runs into bundles, and all that is done with a bundle. `history.sealed` has their format.

Start with `sealing`, `verify` and `retention`, each of which opens with its design.

    making a bundle     sealing, packing, writer, indexes, lineage
    checking one        verify, consistency, signatures
    using one           export, promote, diff, explain, reasons, reinstate
    removing data       retention, references, erase
"""
