"""Files on real workers: kills, a bucket, and the memory that a large one takes."""

import os
import signal
import threading
from contextlib import contextmanager, nullcontext, suppress

import psutil
import pytest

from chordal import RunFailed
from support.file_steps import MEGABYTE, dying, joining, three_steps
from support.fleet import Fleet
from support.remotes import bucket
from support.servers import ROOT, wait_until

STEPS = ROOT / "tests/support/file_steps.py"


@contextmanager
def fleet_of(folder, store, hosts=1):
    """Each worker has a temporary folder of its own, as if it were on another host."""
    with Fleet(folder, [STEPS], store=str(store), lease=10) as fleet:
        for host in range(hosts):
            (folder / f"tmp{host}").mkdir()
            fleet.start_worker(TMPDIR=str(folder / f"tmp{host}"), wait=False)
        for worker in fleet.workers:
            fleet.wait_for(worker)
        yield fleet


def left_in(folder):
    return [path for path in folder.rglob("*") if path.is_file() and "digests.sqlite" not in path.name]


def test_a_kill_leaves_no_partial_file_and_no_litter(tmp_path):
    (source := tmp_path / "source").write_text("abc")
    with fleet_of(tmp_path, tmp_path / "store") as fleet:
        run = fleet.client.submit(dying, {"text": source, "mark": str(tmp_path / "mark")})
        assert run.result(60).read_text() == "ABC"
        first_folder = (tmp_path / "mark").read_text()
        wait_until(lambda: not os.path.exists(first_folder), "the dead attempt's folder to go")
        assert [path.read_text() for path in left_in(tmp_path / "store/blobs")] == ["ABC"]
        assert fleet.client.submit(three_steps, {"megabytes": 17}).result(60) == 17 * MEGABYTE
        assert fleet.workers[0].terminate() == 0
    assert left_in(tmp_path / "tmp0") == []


@pytest.mark.long
@pytest.mark.parametrize("victim", ["slot", "worker"])
def test_a_kill_during_an_upload_leaves_no_part_of_it(tmp_path, monkeypatch, victim):
    with bucket(monkeypatch) as server, fleet_of(tmp_path, "s3://reports/store") as fleet:

        def uploads():
            return server.client.list_multipart_uploads(Bucket="reports").get("Uploads", [])

        run = fleet.client.submit(three_steps, {"megabytes": 150})
        wait_until(uploads, "the upload to begin", 60)
        if victim == "slot":
            for slot in fleet.workers[0].slots():
                slot.kill()
        else:
            fleet.workers[0].signal_group(signal.SIGKILL)
            fleet.start_worker(TMPDIR=str(tmp_path / "tmp0"))
        assert run.result(120) == 150 * MEGABYTE
        assert run.read(lambda view: dict(view.operations()))["make"].attempt == 2
        assert fleet.workers[-1].terminate() == 0
        wait_until(lambda: not left_in(tmp_path / "tmp0"), "the keeper to end")
        assert uploads() == []


@pytest.mark.long
def test_files_move_through_a_bucket(tmp_path, monkeypatch):
    with bucket(monkeypatch) as server, fleet_of(tmp_path, "s3://reports/store", hosts=2) as fleet:
        texts = {f"in/проба [{number}].txt": "abcdefg"[:number] for number in range(7)}
        for key, text in texts.items():
            server.client.put_object(Bucket="reports", Key=key, Body=text.encode())
        inputs = {"texts": [f"s3://reports/{key}" for key in texts]}
        assert fleet.client.submit(joining, inputs).result(60) == "".join(texts.values()).upper()
        assert fleet.client.submit(three_steps, {"megabytes": 40}).result(60) == 40 * MEGABYTE

        for worker in fleet.workers:
            worker.signal_group(signal.SIGSTOP)
        run = fleet.client.submit(joining, inputs)
        server.client.put_object(Bucket="reports", Key="in/проба [3].txt", Body=b"xyz")
        for worker in fleet.workers:
            worker.signal_group(signal.SIGCONT)
        with pytest.raises(RunFailed, match=r"CH-4382.*проба \[3\].txt has changed"):
            run.result(60)


@pytest.mark.long
@pytest.mark.parametrize("store", ["folder", "bucket"])
def test_a_large_file_takes_little_memory(tmp_path, monkeypatch, store):
    """LARGE_FILE_MEGABYTES sets its size."""
    megabytes, peaks, done = int(os.environ.get("LARGE_FILE_MEGABYTES", 5 * 1024)), {}, threading.Event()

    def watch(workers):
        while not done.wait(0.1):
            for main in (psutil.Process(worker.process.pid) for worker in workers):
                for process in (main, *main.children(recursive=True)):
                    with suppress(psutil.Error):
                        peaks[process.pid] = max(peaks.get(process.pid, 0), process.memory_info().rss)

    with bucket(monkeypatch) if store == "bucket" else nullcontext():
        url = "s3://reports/store" if store == "bucket" else tmp_path / "store"
        with fleet_of(tmp_path, url) as fleet:
            (watcher := threading.Thread(target=watch, args=(fleet.workers,))).start()
            try:
                run = fleet.client.submit(three_steps, {"megabytes": megabytes})
                assert run.result(1800) == megabytes * MEGABYTE
            finally:
                done.set()
                watcher.join()
            fleet.workers[0].terminate()
    print(f"the largest process had {max(peaks.values()) // MEGABYTE} MB")
    assert max(peaks.values()) < 300 * MEGABYTE
    assert left_in(tmp_path / "tmp0") == []
