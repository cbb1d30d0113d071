import json
from pathlib import Path

samples, report = map(Path, snakemake.input), Path(snakemake.output[0])  # noqa: F821
totals = {one.stem: sum(map(int, one.read_text("utf-8").split()[1::2])) for one in samples}
report.write_text(json.dumps(totals, ensure_ascii=False, indent=1), "utf-8")
