"""Pipeline scripts, and clients of their protocol."""

import http.client
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import grpc
import yaml
from google.protobuf import json_format

from . import BINARY, HOUSE, ROOT
from .clients import PATIENCE, Client, Refused
from .messages import message
from .server import environment

PACKAGE = "baidu.paddle_serving.pipeline_serving"
Request, Response = message(f"{PACKAGE}.Request"), message(f"{PACKAGE}.Response")
HOUSE_TEXT = ", ".join(map(str, HOUSE))
ENVIRONMENT = {"PYTHONPATH": ROOT / "python", "SERVING_BIN": BINARY, "OARLOCK_FLAGS": "--host=127.0.0.1 --port=0"}

SCRIPT = """\
import json, os, signal, sys, time
import numpy as np
from oarlock import *

def only(input_dicts):
    (inputs,) = input_dicts.values()
    return inputs

{}

class Service(WebService):
    def get_pipeline_response(self, read_op):
        return {}

service = Service(name="s")
service.prepare_pipeline_config("config.yml")
service.run_service()
"""


def write_config(folder, **config):
    (folder / "config.yml").write_text(yaml.safe_dump(config, sort_keys=False))
    return "--pipeline=config.yml"


def write_script(folder, code, last='Own("own", [read_op])', **config):
    """Returns the command that serves `code`. `last` is the expression for the last op."""
    write_config(folder, **config)
    (folder / "web_service.py").write_text(SCRIPT.format(textwrap.dedent(code), last))
    return [sys.executable, "web_service.py"]


def run_script(command, folder, **env):
    """For a script that must not start. Returns what it printed."""
    done = subprocess.run(
        command, cwd=folder, env=environment(**ENVIRONMENT | env), capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 1 and "panicked" not in done.stderr, done.stdout + done.stderr
    return done.stdout + done.stderr


def local(model, **more):
    return {"local_service_conf": {"model_config": str(model), **more}}


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def named_memory():
    return set(os.listdir("/dev/shm"))


class PipelineClient(Client):
    def ask(self, *tensors, name="s", logid=0, **values):
        """The reply's values by key. An `err_no` is raised."""
        reply = self.send(Request(key=values, value=values.values(), tensors=tensors, name=name, logid=logid))
        if reply.err_no:
            raise Refused(reply.err_no, reply.err_msg)
        return dict(zip(reply.key, reply.value, strict=True))

    def refusal(self, *tensors, **values):
        try:
            reply = self.ask(*tensors, **values)
        except Refused as refused:
            return refused
        raise AssertionError(f"the request was answered: {reply}")


class Http(PipelineClient):
    def __init__(self, port):
        self.connection = http.client.HTTPConnection("127.0.0.1", port, PATIENCE)

    def post(self, body, path="/s/prediction", **headers):
        self.connection.request("POST", path, body, {key.replace("_", "-"): value for key, value in headers.items()})
        reply = self.connection.getresponse()
        assert reply.status == 200
        return json.load(reply)

    def send(self, request):
        body = json.dumps(json_format.MessageToDict(request, preserving_proto_field_name=True))
        return json_format.ParseDict(self.post(body, f"/{request.name}/prediction"), Response())


class Grpc(PipelineClient):
    def __init__(self, port):
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        self.connection = grpc.insecure_channel(f"127.0.0.1:{port}", options)

    def send(self, request):
        stub = self.connection.unary_unary(f"/{PACKAGE}.PipelineService/inference", None, Response.FromString)
        return stub(request.SerializeToString(), PATIENCE)
