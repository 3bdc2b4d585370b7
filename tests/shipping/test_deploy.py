"""deploy/: replicas behind a real HAProxy, and the manifests against the real server and a real kube-apiserver."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from collections import Counter

import numpy as np
import pytest
import yaml

from support import BINARY, ROOT, downloads, hosts, models, triton
from support.certificates import Authority
from support.clients import Brpc, Client, Grpc, HttpJson, Refused
from support.load import Load
from support.server import wait_for

DEPLOY = ROOT / "deploy"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def launch(tmp_path):
    """launch(port, command, ...) runs another program until the test ends, and waits for its port."""
    processes, log = [], tmp_path / "others.log"

    def launch(port, *command, **env):
        with log.open("a") as file:
            processes.append(subprocess.Popen(command, env={**os.environ, **env}, stdout=file, stderr=file))
        wait_for(lambda: is_open(port) or processes[-1].poll() is not None, 120)
        assert processes[-1].poll() is None, log.read_text()

    yield launch
    for process in reversed(processes):
        process.kill()
        process.wait()


class Retrying(Client):
    """After code 2003, and only then, it calls once more on a new connection."""

    def __init__(self, port):
        self.port, self.connection, self.retries = port, Brpc(port), 0

    def call(self, message):
        try:
            return self.connection.call(message)
        except Refused as refused:
            if refused.code != 2003:
                raise
        self.connection.close()
        self.connection, self.retries = Brpc(self.port), self.retries + 1
        return self.connection.call(message)


class Fleet:
    """Three replicas of y = x + 1 behind HAProxy."""

    def __init__(self, start, flags):
        self.ports = dict(zip(["WEB", "BRPC", "REPLICA1", "REPLICA2", "REPLICA3"], free_ports(5), strict=True))
        self.start = lambda index: start(command=[BINARY, *flags, f"--port={self.ports[f'REPLICA{index + 1}']}"])
        self.replicas = [self.start(index) for index in range(3)]

    def answered(self):
        return [each.status()["requests"]["successes"] for each in self.replicas]

    def restart(self, index):
        self.replicas[index].process.send_signal(signal.SIGTERM)
        assert self.replicas[index].process.wait(60) == 0
        self.replicas[index] = self.start(index)


@pytest.fixture
def fleet(need, start, launch, tmp_path):
    haproxy = shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin") or need("haproxy")
    model = triton.config(dims=[1], more="dynamic_batching {}"), models.heavy_plus(1)
    flags = [triton.write(tmp_path, {"m": model}), "--default_model=m", "--shutdown_grace_s=2", "--host=127.0.0.1"]

    def fleet(*more):
        made = Fleet(start, [*flags, *more])
        addresses = {name: f"127.0.0.1:{port}" for name, port in made.ports.items()}
        launch(made.ports["BRPC"], haproxy, "-db", "-f", DEPLOY / "haproxy.cfg", **addresses)
        return made

    return fleet


def test_replicas_behind_haproxy_lose_nothing_to_a_rolling_restart_or_a_new_model(fleet, tmp_path):
    three, seen = fleet("--model-control-mode=poll", "--repository-poll-secs=1"), Counter()
    ports, replicas = three.ports, three.replicas

    def call(client, number):
        feed = {"x": np.float32([[number]])}
        added = (client.infer("m", feed) if isinstance(client, triton.Client) else client.infer(**feed))["y"] - number
        seen[type(client), added.item()] += 1

    kinds, over_brpc = [HttpJson, Grpc, triton.Grpc], [Retrying(ports["BRPC"]) for _ in range(3)]
    with Load([*over_brpc, *(kind(ports["WEB"]) for kind in kinds * 2)], call):
        for number in range(3):
            wait_for(lambda: min(three.answered()) > 50)
            three.restart(number)
        triton.write(tmp_path, {"m": (None, {2: models.heavy_plus(2)})})
        wait_for(lambda: all(each.model()["version"] == 2 for each in replicas))
        time.sleep(0.5)
        old = seen.copy()
        wait_for(lambda: all(seen[kind, 2] > old[kind, 2] + 50 for kind in (*kinds, Retrying)))
    print(dict(seen), [client.retries for client in over_brpc])
    assert {added for _, added in seen} == {1, 2} and all(seen[key] == old[key] for key in seen if key[1] == 1)
    assert all(client.retries for client in over_brpc)


@pytest.mark.full
def test_paddles_own_client_loses_nothing_where_a_drain_closes_its_connection(fleet, stock_python, tmp_path):
    three, config = fleet("--brpc_drain=close"), tmp_path / "client.prototxt"
    declared = '{0}_var {{ name: "{1}" alias_name: "{1}" is_lod_tensor: false {0}_type: 1 shape: 1 }}'
    config.write_text(declared.format("feed", "x") + declared.format("fetch", "y"))
    command = [stock_python, ROOT / "tests/scripts/stock_load.py", config, f"127.0.0.1:{three.ports['BRPC']}"]
    with (
        (tmp_path / "client.log").open("w") as log,
        subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=log, stderr=log),
    ):
        for _ in range(3):
            wait_for(lambda: max(three.answered()) > 200)
            three.restart(np.argmax(three.answered()))
        wait_for(lambda: max(three.answered()) > 200)
    assert re.search(r"RESULTS \d+ 0\n", (tmp_path / "client.log").read_text())


def manifest(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def serve_container(start, container):
    """With its arguments, but on our example and on free ports of loopback."""
    arguments = [re.sub(r"=(/mnt)?/models$", f"={ROOT}/conf/triton", each) for each in container["args"]]
    ports = [f"--{name}-port=0" for name in ("http", "grpc", "metrics")]
    server = start(command=[BINARY, "--nofetch", *arguments, *ports, "--host=127.0.0.1"])
    assert "WARN" not in server.log and server.get("/v2/models/uci_housing/ready")[0] == 200
    return server, sum(int(seconds) for seconds in re.findall(r"shutdown_\w+_s=(\d+)", str(arguments)))


def test_the_deployments_probes_and_drain_match_the_server(start):
    pod = manifest("kubernetes/deployment.yaml")["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    server, longest_stop = serve_container(start, container)
    assert longest_stop < pod["terminationGracePeriodSeconds"]
    defaults = dict(re.findall(r"--(\w+)-port=(\d+)", hosts.call(BINARY, "--help")))
    assert {port["name"]: str(port["containerPort"]) for port in container["ports"]} == defaults

    def probe(kind):
        asked = container[f"{kind}Probe"]["httpGet"]
        assert asked["port"] == "metrics"
        return server.get(asked["path"], re.search(r"Metrics on http://127.0.0.1:(\d+)", server.log)[1])[0]

    assert [probe(kind) for kind in ("startup", "readiness", "liveness")] == [200] * 3
    server.process.send_signal(signal.SIGTERM)
    wait_for(lambda: probe("readiness") == 503)
    time.sleep(container["readinessProbe"]["periodSeconds"] * container["readinessProbe"]["failureThreshold"])
    assert probe("liveness") == server.get("/v2/models/uci_housing")[0] == 200


def test_kserves_container_serves_and_stops_within_a_pods_default_time(start):
    assert 0 < serve_container(start, manifest("kserve-runtime.yaml")["spec"]["containers"][0])[1] < 30


@pytest.mark.full
def test_a_real_api_server_accepts_the_core_objects(need, launch, tmp_path):
    need("micromamba")
    tools = downloads.conda("kubernetes", "kubernetes-server", "kubernetes-client", "etcd") / "bin"
    (store, peer, api), keys = free_ports(3), Authority(tmp_path / "keys").folder
    urls = {f"{flag}-urls": store for flag in ("listen-client", "advertise-client")} | {"listen-peer-urls": peer}
    flags = [f"--{flag}=http://127.0.0.1:{port}" for flag, port in urls.items()]
    launch(store, tools / "etcd", f"--data-dir={tmp_path}/etcd", *flags)
    (tmp_path / "users.csv").write_text("test-token,tester,1,system:masters\n")
    settings = {
        **{"etcd-servers": f"http://127.0.0.1:{store}", "token-auth-file": tmp_path / "users.csv"},
        **{"bind-address": "127.0.0.1", "advertise-address": "127.0.0.1", "endpoint-reconciler-type": "none"},
        **{"secure-port": api, "tls-cert-file": keys / "server.pem", "tls-private-key-file": keys / "server.key"},
        **{f"service-account-{name}-file": keys / "client.key" for name in ("key", "signing-key")},
        **{"service-account-issuer": "test", "service-cluster-ip-range": "10.0.0.0/24", "cert-dir": tmp_path},
        "disable-admission-plugins": "ServiceAccount",
    }
    launch(api, tools / "kube-apiserver", *(f"--{name}={value}" for name, value in settings.items()))

    def kubectl(*arguments, text=None):
        command = [tools / "kubectl", f"--server=https://127.0.0.1:{api}", f"--certificate-authority={keys}/ca.pem"]
        command += ["--token=test-token", "--kubeconfig=/dev/null", f"--cache-dir={tmp_path}", "--warnings-as-errors"]
        return subprocess.run([*command, *arguments], input=text, capture_output=True, text=True, timeout=120)

    strictest = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
    wait_for(lambda: kubectl("label", "namespace", "default", *strictest).returncode == 0, 120)
    done = kubectl("apply", "--validate=strict", "-k", DEPLOY / "kubernetes")
    assert done.returncode == 0 and done.stdout.count(" created") == 5, done.stdout + done.stderr
    print(kubectl("version").stdout)

    def admits(containers):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": {"containers": containers}}
        return kubectl("create", "--dry-run=server", "-f", "-", text=json.dumps(pod)).returncode == 0

    (container,) = manifest("kserve-runtime.yaml")["spec"]["containers"]
    assert admits([container]) and not admits([{**container, "securityContext": {}}])
