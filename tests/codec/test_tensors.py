"""Every tensor type, and the reader's checks against the model's real signature."""

import numpy as np
import pytest

from support import HOUSE, configs, models
from support.clients import Brpc, code
from support.messages import TYPES, Request, Tensor, arrays, request, tensor
from support.server import Server

ONNX_TYPES = {0: "int64", 1: "float", 2: "int32", 3: "double", 4: "int16", 5: "float16", 6: "bfloat16"}
ONNX_TYPES |= {7: "uint8", 8: "int8", 9: "bool", 20: "string"}


@pytest.fixture(scope="module")
def echoes(tmp_path_factory):
    """A service for each type, named as ONNX names it."""
    echo = {name: models.identity(name) for name in ONNX_TYPES.values()}
    echo["image"] = models.identity("uint8", "N, H, W, 3")
    echo["row"] = models.identity("uint8", "1, L, 3")
    echo["scalar"] = models.parse("(float x) => (float y) { y = Neg(x) }")
    echo["through"] = models.parse("(float[N, W] x) => (float[N, W] x, float[N, W] y) { y = Neg(x) }")
    echo["unsigned"] = models.parse("(float[N] x) => (float[N] y, uint32[N] u) { y = Neg(x)\n u = Cast <to = 12> (x) }")
    folder = tmp_path_factory.mktemp("echoes")
    with Server(configs.write(folder, echo, engine="runtime_thread_num: 1 batch_infer_size: 2"), cwd=folder) as server:
        yield server


def extremes(dtype):
    if dtype is object:
        return np.array([["", "plain"], ["中文", 'a\0"b'], ["x" * 5000, "\n"]], object)
    if np.issubdtype(dtype, np.integer):
        return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max], [0, 1], [100, 7]], dtype)
    return np.array([[0, -1.5], [1e-3, np.inf], [0, 300]]).astype(dtype)


@pytest.mark.parametrize("elem_type", ONNX_TYPES)
def test_each_type_goes_in_typed_or_raw_and_comes_back(echoes, connect, elem_type):
    client, x = connect(echoes), extremes(TYPES[elem_type][0])
    for sent in x, x[:0]:
        for raw in [False] if elem_type == 20 else [False, True]:
            y = arrays(client.call(request(tensor("x", sent, raw=raw)), service=ONNX_TYPES[elem_type]))["y"]
            assert (y.dtype, y.shape, y.tolist()) == (sent.dtype, sent.shape, sent.tolist())


def test_scalars_and_inputs_that_pass_straight_through(echoes, connect):
    client, x = connect(echoes), np.arange(4000, dtype=np.float32).reshape(2, -1)
    assert arrays(client.call(request(x=np.array(2, np.float32)), service="scalar"))["y"].tolist() == -2
    np.testing.assert_array_equal(arrays(client.call(request(x=x), service="through"))["x"], x)


def test_an_output_with_no_paddle_type_is_refused_only_if_fetched(echoes, connect):
    client = connect(echoes)
    assert 'output "u" is UINT32' in client.refusal(request(x=[1]), service="unsigned").text
    assert arrays(client.call(request(x=[1], fetch=["y"]), service="unsigned"))["y"] == [-1]


@pytest.mark.parametrize(
    ("service", "sent", "count", "understood"),
    [
        ("uint8", [3], 6, (2, 3)),
        ("uint8", [2, 3], 6, (2, 3)),
        ("image", [2, 2, 3], 24, (2, 2, 2, 3)),
        ("image", [-1, 2, 3], 24, (1, 4, 2, 3)),
        ("row", [1, 3], 12, (1, 4, 3)),
        ("image", [-1, -1, 3], 24, None),
        ("image", [3], 24, None),
        ("uint8", [4], 6, None),
        ("uint8", [2, 3], 12, None),
    ],
)
def test_the_stock_clients_short_shape_is_completed_but_never_guessed(echoes, service, sent, count, understood):
    message = request(Tensor(name="x", elem_type=7, shape=sent, tensor_content=bytes(count)))
    with Brpc(echoes.port) as client:
        if understood:
            assert arrays(client.call(message, service=service))["y"].shape == understood
        else:
            assert str(sent) in client.refusal(message, service=service).text


def house(**changes):
    return Tensor(**{"name": "x", "elem_type": 1, "shape": [1, 13], "float_data": HOUSE, **changes})


BAD_REQUESTS = [
    (Request(), 'lacks the tensor "x" FP32 [-1, 13]; its tensors are: none'),
    (request(house(name="z")), 'lacks the tensor "x" FP32 [-1, 13]; its tensors are: "z"'),
    (request(house(), house(name="z")), 'tensor "z" is not an input; the inputs are "x" FP32 [-1, 13]'),
    (request(house(), house()), 'tensor "x" came twice'),
    (request(house(name="")), "neither `name` nor `alias_name`"),
    (request(x=np.zeros((1, 13), np.int64)), 'tensor "x": expected type FP32, but INT64 came'),
    (request(house(elem_type=0)), "carried in int64_data, but float_data came; move the data, or set elem_type to 1"),
    (request(house(elem_type=99)), 'tensor "x": elem_type 99 is no type'),
    (request(Tensor(name="x", elem_type=10, shape=[1], complex64_data=[1, 2])), "but COMPLEX64 came"),
    (request(house(tensor_content=b"1234")), "both float_data and tensor_content"),
    (request(x=[HOUSE[:12]]), 'tensor "x": expected shape [-1, 13], but [1, 12] came'),
    (request(x=HOUSE), "but [13] came; add the batch dimension"),
    (request(x=[[HOUSE]]), "one batch dimension too many"),
    (request(house(shape=[-1, 13])), "but [-1, 13] came; send the real size"),
    (request(house(shape=[2, 13])), 'tensor "x": shape [2, 13] needs 26 FP32 values, but 13 came'),
    (request(house(shape=[2**31 - 1, 13])), "but 13 came"),
    (request(house(float_data=[], tensor_content=bytes(53))), "needs 52 bytes of FP32, but 53 came"),
    (request(house(lod=[1, 1])), "must start at 0"),
    (request(house(lod=[0, 2, 1])), "must not decrease"),
    (request(house(lod=[0, 5])), "must end at 1, the rows of the tensor, but ends at 5"),
    (request(house(lod=[0, 2, 0, 1])), "must end at 1, the sequences of the next level"),
    (request(house(lod=[0, -1])), "negative offset"),
    (request(house(), fetch=["prize"]), 'no output "prize" to fetch; the outputs are "price"'),
    (request(house(name="名字%")), '"名字%"'),
]


def test_a_bad_request_names_the_tensor_what_was_expected_and_what_came(example, connect):
    client = connect(example)
    for message, words in BAD_REQUESTS:
        refused = client.refusal(message)
        assert words in refused.text
        assert refused.code == code(client, "bad request"), words


def test_shapes_that_overflow_and_booleans_that_are_not(echoes, connect):
    client = connect(echoes)
    for shape in [2**31 - 1] * 3 + [3], [0, 2**31 - 1, 2**31 - 1, 3]:
        assert "overflows" in client.refusal(request(Tensor(name="x", elem_type=7, shape=shape)), service="image").text
    two = Tensor(name="x", elem_type=9, shape=[1, 1], tensor_content=b"\2")
    assert "must be 0 or 1" in client.refusal(request(two), service="bool").text


def test_feeds_and_fetches_by_name_or_alias(serve, connect):
    graph = """(float[N] a, float[N] b) => (float[N] d, float[N] s, float[N] n)
        { d = Sub(a, b)\n s = Add(a, b)\n n = Neg(a) }"""
    general = """feed_var { name: "a" alias_name: "b" feed_type: 1 }
        feed_var { name: "b" alias_name: "right" feed_type: 1 }
        fetch_var { name: "s" alias_name: "sum" fetch_type: 1 }
        fetch_var { name: "d" alias_name: "diff" fetch_type: 1 }"""
    client = connect(serve(models.parse(graph), general={"m": general}))

    def outputs(*feeds, fetch=()):
        tensors = [Tensor(elem_type=1, shape=[1], float_data=[value], **names) for value, names in feeds]
        reply = client.call(request(*tensors, fetch=fetch)).outputs[0]
        return [(each.name, each.alias_name, each.float_data[0]) for each in reply.tensor]

    both = [("s", "sum", 7), ("d", "diff", 3)]
    assert outputs((2, {"name": "b"}), (5, {"name": "a"})) == both
    assert outputs((2, {"name": "right"}), (5, {"alias_name": "b"})) == both
    assert outputs((5, {"name": "a"}), (2, {"name": "b"}), fetch=["d", "n"]) == [both[1], ("n", "n", -5)]
    assert 'lacks the tensor "a"' in client.refusal(request(b=[1])).text


@pytest.mark.parametrize("declared", [True, False])
def test_offsets_follow_rows_through_a_model_that_never_sees_them(serve, connect, declared):
    general = f'fetch_var {{ name: "y" fetch_type: 1 is_lod_tensor: {declared} shape: -1 }}'
    client = connect(serve(models.plus(1), general={"m": general}))
    y = client.call(request(tensor("x", [[1], [2], [3]], lod=[0, 2, 3, 0, 0, 1, 3]))).outputs[0].tensor[0]
    assert (y.float_data, y.lod, y.inner_lod) == ([2, 3, 4], *(([0, 2, 3], [0, 0, 1, 3]) if declared else ([], [])))
