"""Chains, fan-out, joins, and several workflows or services."""

import pytest

from support import configs, models
from support.clients import Brpc
from support.configs import node, service, workflow
from support.messages import array, request
from support.server import run

READER = node("in", "Reader")


def by_engine(server, message, **options):
    with Brpc(server.port) as client:
        outputs = client.call(message, **options).outputs
    return [(out.engine_name, {each.alias_name: array(each).item() for each in out.tensor}) for out in outputs]


def test_a_chain_in_any_file_order(serve):
    nodes = node("out", "Response", "b"), node("b", "Infer", "a"), node("a", "Infer", "in"), READER
    server = serve({"a": models.plus(1, "x", "h"), "b": models.plus(10, "h", "y")}, workflows=workflow("w", *nodes))
    assert by_engine(server, request(x=[[100]])) == [("b", {"y": 111})]


def test_an_edge_can_rename_and_a_node_can_join(serve):
    join = models.parse(
        "(float[N, 1] l, float[N, 1] r, float[N, 1] k) => (float[N, 1] y) { d = Sub(l, r)\n y = Mul(d, k) }"
    )
    edges = ("a", 'rename { from: "y" to: "l" }'), ("b", 'rename { from: "y" to: "r" }'), "in"
    nodes = node("a", "Infer", "in"), node("b", "Infer", "in"), node("c", "Infer", *edges), node("out", "Response", "c")
    server = serve({"a": models.plus(10), "b": models.plus(1), "c": join}, workflows=workflow("w", READER, *nodes))
    assert by_engine(server, request(x=[[5]], k=[[2]])) == [("c", {"y": 18})]


@pytest.mark.parametrize("kind", ["Sequence", "Parallel"])
def test_fan_out_overlaps_only_when_parallel(serve, kind):
    nodes = READER, node("a", "Infer", "in"), node("b", "Infer", "in"), node("out", "Response", "b", "a")
    server = serve({"a": models.spinner(), "b": models.spinner()}, workflows=workflow("w", *nodes, kind=kind))
    message = request(x=[200])
    assert by_engine(server, message) == [("b", {"y": 200}), ("a", {"y": 200})]
    message.profile_server = True
    with Brpc(server.port) as client:
        _, _, _, a_end, b_start, *_ = client.call(message).profile_time
    assert (b_start < a_end) == (kind == "Parallel")


def test_a_service_runs_its_workflows_in_turn_and_each_service_answers_to_its_name(serve):
    both = {"a": models.plus(1, "x", "p"), "b": models.plus(2, "z", "q")}
    server = serve(both, services=service("Both", "a", "b") + service("OnlyB", "b"))
    assert by_engine(server, request(x=[[0]], z=[[10]])) == [("a", {"p": 1}), ("b", {"q": 12})]
    assert by_engine(server, request(x=[[0]], z=[[10]], fetch=["q"]), service="Both") == [("b", {"q": 12})]
    assert by_engine(server, request(z=[[10]]), service="OnlyB") == [("b", {"q": 12})]


def test_a_later_models_config_may_be_loose(serve):
    nodes = READER, node("a", "Infer", "in"), node("b", "Infer", "a"), node("out", "Response", "b")
    general = {"b": 'feed_var { name: "image" feed_type: 20 } fetch_var { name: "old_name" alias_name: "score" }'}
    chain = {"a": models.plus(1, "x", "h"), "b": models.plus(10, "h", "y")}
    server = serve(chain, workflows=workflow("w", *nodes), general=general)
    assert by_engine(server, request(x=[[0]])) == [("b", {"score": 11})]
    assert 'by position it stands for "y"' in server.log


def test_a_chain_whose_shapes_clash_says_where(serve):
    nodes = READER, node("a", "Infer", "in"), node("b", "Infer", "a"), node("out", "Response", "b")
    server = serve(
        {"a": models.plus(1, "x", "h"), "b": models.plus(1, "h", "y", "N, 2")}, workflows=workflow("w", *nodes)
    )
    with Brpc(server.port) as client:
        text = client.refusal(request(x=[[0]])).text
    assert 'node "b": input "h" from the node before: expected shape [-1, 2], but [1, 1] came' in text


A, B, OUT = node("a", "Infer", "in"), node("b", "Infer", "a"), node("out", "Response", "b")


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([READER, A, B, OUT], 'node "b" takes "x" FP32 [-1, -1], but the nodes before it give "y" FP32'),
        (
            [READER, A, node("b", "Infer", ("a", 'rename { from: "q" to: "x" }')), OUT],
            '`rename` from "q" to "x" matches no',
        ),
    ],
    ids=range(2),
)
def test_a_graph_that_cannot_run_is_refused_with_its_place(tmp_path, nodes, words):
    flagfile = configs.write(tmp_path, {"a": models.plus(1), "b": models.plus(2)}, workflows=workflow("w", *nodes))
    result = run("check", flagfile, cwd=tmp_path)
    assert result.returncode == 1
    assert any(words in line and "error: conf/workflow.prototxt:" in line for line in result.stdout.splitlines()), (
        result.stdout
    )


def test_a_chain_whose_shapes_can_never_agree_is_refused_at_start(tmp_path):
    chain = {"a": models.plus(1, "x", "h", "N, 4"), "b": models.plus(1, "h", "y", "N, 2")}
    result = run("check", configs.write(tmp_path, chain, workflows=workflow("w", READER, A, B, OUT)), cwd=tmp_path)
    assert 'node "b" takes "h" FP32 [-1, 2], but "a" gives "h" FP32 [-1, 4]' in result.stdout
