"""Paddle's messages, compiled from our .proto files by Google's protoc, to and from NumPy."""

import tempfile

import ml_dtypes
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_tools import protoc

from . import ROOT

PACKAGE = "baidu.paddle_serving.predictor.general_model"


def _compile():
    with tempfile.NamedTemporaryFile() as out:
        names = [path.name for path in (ROOT / "proto").glob("*.proto")]
        assert protoc.main(["protoc", f"-I{ROOT / 'proto'}", f"-o{out.name}", *names]) == 0
        pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString(out.read()).file:
            pool.Add(file)
    return pool


POOL = _compile()


def message(name):
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(name))


Request, Response, Tensor = (message(f"{PACKAGE}.{name}") for name in ("Request", "Response", "Tensor"))
RpcMeta = message("brpc.RpcMeta")

TYPES = {
    0: (np.int64, "int64_data"),
    1: (np.float32, "float_data"),
    2: (np.int32, "int_data"),
    3: (np.float64, "float64_data"),
    4: (np.int16, None),
    5: (np.float16, None),
    6: (ml_dtypes.bfloat16, None),
    7: (np.uint8, None),
    8: (np.int8, None),
    9: (np.bool_, "bool_data"),
    20: (object, "data"),
}


def tensor(name, array, lod=(), raw=False):
    """A list becomes FP32."""
    array = array if isinstance(array, np.ndarray) else np.array(array, np.float32)
    code, field = next((code, field) for code, (dtype, field) in TYPES.items() if array.dtype == dtype)
    data = {"tensor_content": array.tobytes()} if raw or not field else {field: array.ravel().tolist()}
    return Tensor(name=name, elem_type=code, shape=array.shape, lod=lod, **data)


def request(*tensors, fetch=(), **feeds):
    return Request(tensor=[*tensors, *(tensor(name, array) for name, array in feeds.items())], fetch_var_names=fetch)


def array(tensor):
    dtype, field = TYPES[tensor.elem_type]
    flat = np.array(getattr(tensor, field), dtype) if field else np.frombuffer(tensor.tensor_content, dtype)
    return flat.reshape(tuple(tensor.shape))


def arrays(response):
    """Every output, by alias."""
    return {each.alias_name: array(each) for output in response.outputs for each in output.tensor}
