"""Files as values.

`value` has `File` and `Folder`, and `reference` has the JSON that stands for one. `places` reads the files
that lie outside the store, and `known_digests` saves it from reading one twice. `store.files` keeps the
others, and `steps.workspace` joins it all up for an attempt or a client.
"""
