"""A resume or a fork gives the outputs of a fresh run. `CHORDAL_TEST_FAMILIES` sets how many seeds run."""

import os
import random

import pytest

from chordal.evidence.sealing import seal
from support.file_graphs import KNOBS, Pipeline
from support.reuse import ended


def in_new_folder(folder):
    folder.mkdir()
    (folder / "seed").write_text("seed")
    return {"folder": str(folder), "source": "seed", "target": "out"}


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHORDAL_TEST_FAMILIES", "5"))))
def test_a_resume_or_a_fork_gives_the_outputs_of_a_fresh_run(client, book, tmp_path, seed):
    rng = random.Random(seed)
    pipeline, outside = Pipeline(rng, book), book.folder / "outside"
    flow = client.documents.prepare(pipeline.flow)
    given = {"knobs": dict.fromkeys(KNOBS, 0), "items": ["x", "y"]}
    outside.write_text("0")
    book.set(f"closed-{rng.choice(pipeline.failable)}")
    run = client.submit(flow, given | in_new_folder(tmp_path / "family"))

    for turn in range(5):
        has_failures = run.wait(60).progress.failed
        if rng.random() < 0.3:
            seal(client.engine, run.id)
        is_mended = turn == 4 or rng.random() < 0.7
        book.set(*([] if is_mended else [f"closed-{rng.choice(pipeline.failable)}"]))
        if rng.random() < 0.3:
            outside.write_text(f"edited in turn {turn}")
        if has_failures and rng.random() < 0.7:
            run = run.resume()
        else:
            given["knobs"][rng.choice(KNOBS)] ^= 1
            given["items"] = ["x", "y", "z"] if rng.random() < 0.2 else given["items"]
            run = run.fork(inputs=given)
        if is_mended:
            fresh = client.submit(flow, given | in_new_folder(tmp_path / f"fresh-{turn}"))
            assert ended(run, "succeeded").outputs == ended(fresh, "succeeded").outputs, f"turn {turn}"

    assert book.paid() == sorted(set(book.paid()))
