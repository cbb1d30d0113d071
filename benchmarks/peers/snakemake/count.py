from collections import Counter
from pathlib import Path
from unicodedata import normalize

words, table = Path(snakemake.input[0]), Path(snakemake.output[0])  # noqa: F821
counts = Counter(normalize("NFC", words.read_text("utf-8-sig")).casefold().split())
table.write_text("".join(f"{word}\t{n}\n" for word, n in counts.items()), "utf-8")
