"""Reload as a transaction: the new version goes live whole, or the old one keeps serving."""

import os
import random
import shutil
import time

import numpy as np
import onnx
import pytest

from support import configs, models
from support.clients import CLIENTS, Brpc
from support.load import Load
from support.server import wait_for

# Polling is all but off, so only file events can wake the reloader.
EVENTS = "--reload_interval_s=1000", "--reload_settle_ms=20"


def amount(server, **options):
    with Brpc(server.port) as client:
        return client.infer(x=[[0]], **options)["y"].item()


def publish(folder, model, mark=None):
    (folder / "model.onnx").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    (folder / "marker").write_text(str(mark or time.time_ns()))


def reloads(server, name=None):
    return server.model(name)["metrics"]["reloads"]


def set_time(path, nanoseconds):
    os.utime(path, ns=(nanoseconds, nanoseconds))


def earlier(marker):
    set_time(marker, marker.stat().st_mtime_ns - 1000)


def later(marker):
    set_time(marker, marker.stat().st_mtime_ns + 1000)


@pytest.mark.parametrize(
    ("trigger", "ignored", "fires"),
    [
        ("timestamp_ne", lambda marker: marker.chmod(0o600), earlier),
        ("timestamp_gt", earlier, lambda marker: set_time(marker, marker.stat().st_mtime_ns + 2000)),
        ("md5sum", lambda marker: marker.write_text("1"), lambda marker: marker.write_text("1\n")),
        ("revision", lambda marker: marker.write_text("\ufeff1\r\n"), lambda marker: marker.write_text("2")),
        ("none", later, None),
    ],
)
def test_each_reloadable_type(serve, tmp_path, trigger, ignored, fires):
    server = serve(models.plus(1), "--reload_interval_s=1000", "--reload_settle_ms=100", trigger=trigger)
    onnx.save(models.plus(2), tmp_path / "m/model.onnx")
    ignored(tmp_path / "m/marker")
    time.sleep(0.5)
    assert amount(server) == 1
    if fires:
        fires(tmp_path / "m/marker")
        wait_for(lambda: server.model()["last_reload"])
        assert amount(server) == 2 and reloads(server) == {"success": 1, "failure": 0}
        assert server.model()["generation"] == 2 and server.model()["watched_file"] == "m/marker"


def test_polling_sees_what_file_events_miss(serve, tmp_path, tmp_path_factory):
    server = serve(models.plus(1), "--reload_interval_s=1")
    twin = tmp_path_factory.mktemp("unwatched") / "marker"
    twin.hardlink_to(tmp_path / "m/marker")
    onnx.save(models.plus(2), tmp_path / "m/model.onnx")
    time.sleep(0.3)
    later(twin)
    wait_for(lambda: amount(server) == 2)


def test_a_marker_may_come_after_the_start(start, tmp_path):
    flagfile = configs.write(tmp_path, models.plus(1))
    (tmp_path / "m/marker").unlink()
    server = start(flagfile, *EVENTS)
    assert "m/marker does not exist" in server.log
    publish(tmp_path / "m", models.plus(2))
    wait_for(lambda: amount(server) == 2)


def test_a_bare_file_is_its_own_marker(start, tmp_path):
    onnx.save(models.plus(1), tmp_path / "m.onnx")
    server = start("--model", "m.onnx", *EVENTS)
    onnx.save(models.plus(2), tmp_path / "m.onnx")
    wait_for(lambda: amount(server) == 2)


@pytest.mark.parametrize("order", [["model.onnx", "weights.bin"], ["weights.bin", "model.onnx"]], ids="-".join)
def test_a_bare_file_goes_live_only_with_its_own_weights(start, tmp_path, order):
    models.save_with_weights(tmp_path / "live", "Add", 10)
    models.save_with_weights(tmp_path / "new", "Sub", 100)
    server = start("--model=live/model.onnx", *EVENTS)
    shutil.copy(tmp_path / "new" / order[0], tmp_path / "live")
    time.sleep(0.5)
    assert amount(server) == 10
    shutil.copy(tmp_path / "new" / order[1], tmp_path / "live")
    wait_for(lambda: amount(server) == -100, 5)
    wait_for(lambda: reloads(server) == {"success": 1, "failure": 0})


@pytest.mark.full
def test_new_weights_alone_go_live_after_a_longer_wait(start, tmp_path):
    models.save_with_weights(tmp_path / "live", "Add", 10)
    models.save_with_weights(tmp_path / "new", "Add", 100)
    server = start("--model=live/model.onnx", *EVENTS)
    shutil.copy(tmp_path / "new/weights.bin", tmp_path / "live")
    wait_for(lambda: amount(server) == 100)


def test_renaming_folders_and_swapping_links(start, tmp_path):
    flagfile, live = configs.write(tmp_path, models.plus(1)), tmp_path / "m"
    server = start(flagfile, *EVENTS)

    def staged(path, version):
        path.mkdir(parents=True)
        publish(path, models.plus(version))
        set_time(path / "marker", version)
        return path

    def link(path, target):
        path.with_name("new-link").symlink_to(target)
        path.with_name("new-link").replace(path)

    for version in 2, 3:
        live.rename(tmp_path / f"old{version}")
        staged(tmp_path / "staged", version).rename(live)
        wait_for(lambda: amount(server) == version)  # noqa: B023

    shutil.rmtree(live)
    wait_for(lambda: "is gone; the loaded version stays" in server.log)
    assert amount(server) == 3 and server.get("/ready")[0] == 200
    for version in 4, 5:
        link(live, staged(tmp_path / f"store/deep/{version}", version))
        wait_for(lambda: amount(server) == version)  # noqa: B023

    # As Kubernetes mounts a volume.
    live.unlink()
    live.mkdir()
    for name in "model.onnx", "marker":
        (live / name).symlink_to(f"..data/{name}")
    for version in 6, 7:
        link(live / "..data", staged(live / f"..{version}", version).name)
        wait_for(lambda: amount(server) == version)  # noqa: B023
    assert reloads(server)["failure"] == 0


@pytest.mark.parametrize("external", [False, True])
def test_overwriting_files_in_place_never_disturbs_the_loaded_version(start, tmp_path, external):
    flagfile = configs.write(tmp_path, {"m": None})

    def save(value):
        table = np.full(1 << 18, value, np.float32)
        model = models.parse("(float[N, 1] x) => (float[N, 1] y) { i = Cast <to = 7> (x)\n y = Gather(t, i) }", t=table)
        (tmp_path / "m/weights.bin").write_bytes(b"")
        onnx.save(model, tmp_path / "m/model.onnx", save_as_external_data=external, location="weights.bin")

    save(1)
    server = start(flagfile, *EVENTS)
    for path in (tmp_path / "m").glob("[mw][oe]*"):
        path.write_bytes(b"")
    assert amount(server) == 1
    save(2)
    assert amount(server) == 1
    later(tmp_path / "m/marker")
    wait_for(lambda: amount(server) == 2)


FAILS_AT_RUN_TIME = models.parse("(float[N, 1] x) => (float[N, 1] y) { y = Reshape(x, seven) }", seven=[7, 1])
BAD_VERSIONS = {
    "empty": (b"", "cut short"),
    "truncated": (models.heavy_plus(9).SerializeToString()[:9000], "cut short"),
    "renamed input": (models.plus(9, x="input", dims="N, 1"), "would break clients"),
    "other width": (models.plus(9, dims="N, 2"), '"x" FP32 [-1, 2]'),
    "other type": (models.identity("double", "N, 1"), "would break clients"),
    "renamed output": (models.plus(9, y="z", dims="N, 1"), "would break clients"),
    "other output width": (
        models.parse("(float[N, 1] x) => (float[N, 2] y) { y = Concat <axis = 1> (x, x) }"),
        "[-1, 2]",
    ),
    "fails to run": (FAILS_AT_RUN_TIME, "trial run failed"),
}
DECLARED = {"m": 'fetch_var { name: "y" fetch_type: 1 }'}


@pytest.mark.parametrize("name", BAD_VERSIONS)
def test_a_bad_version_is_shown_and_the_old_one_keeps_serving(serve, tmp_path, name):
    server = serve(models.plus(1, dims="N, 1"), *EVENTS, general=DECLARED)
    bad, words = BAD_VERSIONS[name]
    publish(tmp_path / "m", bad)
    attempt = wait_for(lambda: server.model()["last_reload"])
    assert attempt["result"] == "failure" and words in attempt["error"]
    assert amount(server) == 1 and server.get("/ready")[0] == 200
    wait_for(lambda: "the old version keeps serving" in server.log)
    # Mending the file is enough: the marker's request still stands.
    onnx.save(models.plus(2), tmp_path / "m/model.onnx")
    wait_for(lambda: amount(server) == 2)


def test_a_failure_is_retried_and_holds_up_no_other_model(serve, tmp_path):
    server = serve({"m": models.plus(1), "other": models.plus(1)}, *EVENTS)
    publish(tmp_path / "m", b"not a model")
    publish(tmp_path / "other", models.plus(2))
    wait_for(lambda: reloads(server, "other")["success"] == 1)
    wait_for(lambda: "the next try is in 2 s" in server.log)


def test_the_configured_warmup_guards_each_version(serve, tmp_path):
    def picker(size):
        graph = "(float[N, 1] x) => (float[N, 1] y) { i = Cast <to = 7> (x)\n y = Gather(t, i) }"
        return models.parse(graph, t=np.full(size, size, np.float32))

    server = serve(picker(100), *EVENTS, engine='warmup { input { name: "x" shape: [2, 1] values: 99 } }')
    publish(tmp_path / "m", picker(50))
    assert "`warmup` request failed" in wait_for(lambda: server.model()["last_reload"])["error"]
    assert amount(server) == 100


def test_files_that_are_still_changing_are_not_loaded(serve, tmp_path):
    server = serve(models.plus(1), "--reload_settle_ms=1500")
    for version in range(2, 22):
        publish(tmp_path / "m", models.plus(version))
        time.sleep(0.1)
    wait_for(lambda: server.model()["last_reload"])
    assert amount(server) == 21 and reloads(server) == {"success": 1, "failure": 0}


def copy_slowly(folder, model):
    data = model.SerializeToString()
    (folder / "marker").write_text(str(time.time_ns()))
    with open(folder / "model.onnx", "wb", buffering=0) as file:
        for start in range(0, len(data), len(data) // 3):
            file.write(data[start : start + len(data) // 3])
            time.sleep(0.03)


@pytest.mark.parametrize("count", [40, pytest.param(200, marks=pytest.mark.full)])
def test_many_reloads_under_load(serve, tmp_path, count):
    """Version v adds v, and a request of 9 rows is split in three, so one answer from two versions would show."""
    settings = "runtime_thread_num: 2 batch_infer_size: 3"
    server = serve(models.heavy_plus(0, 512), *EVENTS, "--request_cache_size=3000", engine=settings, general=DECLARED)
    folder, chance, live, newest = tmp_path / "m", random.Random(0), [0], {}

    def step(client, number):
        x, floor = np.arange(9, dtype=np.float32).reshape(9, 1) + number % 7, max(live[0], newest.get(client, 0))
        (version,) = set((client.infer(x=x)["y"] - x).ravel())
        assert floor <= version <= live[0] + 1
        newest[client] = version

    def fail_once(disturb):
        before = reloads(server)["failure"]
        disturb()
        wait_for(lambda: reloads(server)["failure"] > before)

    def usage():
        wait_for(lambda: server.proc("Threads") <= threads + 2)
        return server.proc("RssAnon"), server.descriptors()

    threads, seen = server.proc("Threads"), []
    with Load([kind(server.port) for kind in CLIENTS], step) as load:
        for version in range(1, count + 1):
            good = models.heavy_plus(version, 512)
            match chance.choice(["plain", "plain", "slow", "truncated", "signature", "vanish"]):
                case "slow":
                    # The old file would be a good answer to the marker, so it goes first.
                    (folder / "model.onnx").unlink()
                    copy_slowly(folder, good)
                    good = None
                case "truncated":
                    fail_once(lambda: publish(folder, good.SerializeToString()[: chance.randrange(1 << 20)]))  # noqa: B023
                case "signature":
                    fail_once(lambda: publish(folder, BAD_VERSIONS[chance.choice(list(BAD_VERSIONS))][0]))
                case "vanish":
                    shutil.rmtree(folder)
                    time.sleep(0.03)
                    folder.mkdir()
            if good:
                publish(folder, good)
            wait_for(lambda: amount(server) == version)  # noqa: B023
            live[0] = version
            if version % 10 == 0:
                seen.append(usage())
    assert load.done > count and min(newest.values()) > count * 0.75
    assert reloads(server)["success"] >= count and reloads(server)["failure"] > count / 5
    print("RssAnon and descriptors:", seen)
    # Only the long run has enough samples. A version is over 1 MiB, so keeping the last hundred would add 100 MiB.
    if count == 200:
        early, late = np.median(seen[3:8], axis=0), np.median(seen[-5:], axis=0)
        assert late[0] <= early[0] + 8192 and late[1] <= early[1] + 2
