"""Where bundles and large values are kept: a folder, or any fsspec URL.

Start with `store.Store`, which `folder` and `remote` implement. `fleet` ties one store to one ledger.
"""
