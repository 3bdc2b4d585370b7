"""Seeded random ONNX graphs of row-wise and row-mixing operators, and ONNX Runtime's word on whether their rows mix.

A graph grows by steps. Each step is tried on the engine at two batch sizes, so later steps know the shapes and which
axis has the rows. A step mostly keeps clear of that axis, and now and then does not.
"""

import contextlib
import random
from dataclasses import dataclass

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
FAR = 2**63 - 1
# The value that opens a gate, and the number of rows that opens another. Neither occurs while a graph grows.
RARE, MANY = 77, 9
GROWING_ROWS = (2, 3)
# The rows of each request in a merged batch.
BATCHES = ([1, 1], [2, 1, 3], [1, 4, 2, 5], [3, 3])


def session(model, level=onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.graph_optimization_level = 1, 4, level
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


@dataclass
class Tensor:
    name: str
    # Its values at each of GROWING_ROWS.
    samples: list
    # Whether it holds whole numbers that no order of adding can change, so that a comparison cannot flip.
    is_exact: bool

    @property
    def shape(self):
        return self.samples[0].shape

    @property
    def rank(self):
        return len(self.shape)

    @property
    def row_axes(self):
        return [
            axis
            for axis, sizes in enumerate(zip(self.shape, self.samples[1].shape, strict=True))
            if len(set(sizes)) > 1
        ]


class Graph:
    def __init__(self, seed):
        self.random, self.values = random.Random(seed), np.random.default_rng(seed)
        self.opset = self.random.choice([12, 13, 18, 21])
        self.nodes, self.functions, self.count = [], [], 0
        inner = [self.random.choice([1, 2, 2, 3, 4, 6]) for _ in range(self.random.choice([0, 1, 1, 2, 2, 3]))]
        self.inputs = {name: inner for name in "ab"[: self.random.choice([1, 1, 2])]}
        self.declared = {name: [size if self.random.random() < 0.7 else None for size in inner] for name in self.inputs}
        requests = [self.request(rows) for rows in GROWING_ROWS]
        self.tensors = [Tensor(name, [each[name] for each in requests], True) for name in self.inputs]
        wanted = len(self.tensors) + self.random.randint(1, 6)
        for _ in range(30):
            if len(self.tensors) < wanted:
                self.grow(self.random.choice(STEPS))
        last = self.tensors[-1]
        self.node("Identity", last.name, outputs=["y"])
        inputs = {name: [None, *dims] for name, dims in self.declared.items()}
        self.model = self.build(self.nodes, inputs, {"y": [None] * last.rank})
        # Some files declare the shapes that their tensors had when they were exported.
        for tensor in self.tensors[len(self.inputs) :] * self.chance(0.15):
            dims = [
                None if axis in tensor.row_axes and self.chance(0.6) else size for axis, size in enumerate(tensor.shape)
            ]
            self.model.graph.value_info.append(helper.make_tensor_value_info(tensor.name, FLOAT, dims))

    def request(self, rows, rarity=0.0):
        def tensor(shape):
            values = self.values.integers(-3, 4, shape)
            return np.where(self.values.random(shape) < rarity, RARE, values).astype(np.float32)

        return {name: tensor([rows, *inner]) for name, inner in self.inputs.items()}

    def build(self, nodes, inputs, outputs):
        ports = [
            [helper.make_tensor_value_info(name, FLOAT, dims) for name, dims in side.items()]
            for side in (inputs, outputs)
        ]
        return helper.make_model(
            helper.make_graph(nodes, "g", *ports), opset_imports=self.opsets(), ir_version=10, functions=self.functions
        )

    def opsets(self):
        versions = {"": self.opset, "ai.onnx.ml": 3, "com.microsoft": 1, "own": 1}
        return [helper.make_opsetid(*pair) for pair in versions.items()]

    def grow(self, step):
        """Keeps the step if the engine runs it."""
        start, functions = len(self.nodes), len(self.functions)
        self.is_exact, self.used = True, []
        try:
            name = step(self, self.use(self.tensors[-1]))
            model = self.build(self.nodes[start:], {each.name: None for each in self.used}, {name: None})
            engine = session(model, onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL)
            samples = [engine.run(None, {each.name: each.samples[at] for each in self.used})[0] for at in (0, 1)]
            if all(
                0 < each.size < 2000 and np.abs(each).max() < 1e3 and each.ndim == samples[0].ndim < 6
                for each in samples
            ):
                return self.tensors.append(Tensor(name, samples, self.is_exact))
        except Exception:  # A step that does not suit its input raises anything, and is dropped.
            pass
        del self.nodes[start:], self.functions[functions:]

    def use(self, tensor):
        self.is_exact &= tensor.is_exact
        self.used.append(tensor)
        return tensor

    def other(self, like=None):
        """An earlier tensor, mostly of the same shape as `like`."""
        alike = [each for each in self.tensors if like and each.shape == like.shape and self.chance(0.9)]
        return self.use(self.random.choice(alike or self.tensors))

    def chance(self, share):
        return self.random.random() < share

    def name(self):
        self.count += 1
        return f"t{self.count}"

    def node(self, operator, *inputs, outputs=1, **attributes):
        """Returns the name of its first output. An input is a tensor, a name, None or a constant."""
        domain, _, operator = operator.rpartition(":")
        names = [self.name() for _ in range(outputs)] if isinstance(outputs, int) else outputs
        inputs = [self.operand(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, inputs, names, domain=domain, **attributes))
        return names[0]

    def operand(self, value):
        if isinstance(value, Tensor | str | None):
            return getattr(value, "name", value or "")
        array = np.asarray(value)
        return self.node(
            "Constant", value=numpy_helper.from_array(array.astype(np.float32) if array.dtype == float else array)
        )

    def with_axes(self, operator, x, axes, since=13, **attributes):
        if self.opset >= since:
            return self.node(operator, x, axes, **attributes)
        return self.node(operator, x, axes=axes, **attributes)

    def axis(self, x):
        inner = [axis for axis in range(x.rank) if axis not in x.row_axes]
        axis = self.random.choice(inner if self.chance(0.85) else range(x.rank))
        return axis - x.rank * self.chance(0.4)

    def weights(self, *shape):
        return self.values.integers(-2, 3, shape).astype(np.float32)

    def size(self, x, axis):
        """A list of one size, as an exporter reads it at run time."""
        shape = self.node("Shape", x)
        axis %= x.rank
        return self.node("Gather", shape, [axis]) if self.chance(0.5) else self.node("Slice", shape, [axis], [axis + 1])

    def scalar(self, x, axis):
        return self.node("Gather", self.node("Shape", x), axis)

    def sizes(self, parts):
        return self.node("Concat", *([part] if isinstance(part, int) else part for part in parts), axis=0)

    def exact(self, x):
        assert x.is_exact
        return x

    def rough(self, name):
        self.is_exact = False
        return name

    def subgraph(self, inputs, body):
        """`inputs` are pairs of a type and a shape. `body` takes their names, and gives pairs of a name and a type."""
        outer, self.nodes = self.nodes, []
        try:
            ports = [helper.make_tensor_value_info(self.name(), *each) for each in inputs]
            outputs = [
                helper.make_tensor_value_info(self.node("Identity", name), kind, None)
                for name, kind in body(*(each.name for each in ports))
            ]
            return helper.make_graph(self.nodes, self.name(), ports, outputs)
        finally:
            self.nodes = outer


STEPS = []


def step(weight=1):
    return lambda function: STEPS.extend([function] * weight) or function


@step()
def unary(g, x):
    operator = g.random.choice(["Relu", "Neg", "Abs", "Tanh", "Sigmoid", "com.microsoft:Gelu"])
    name = g.node(operator, x)
    return name if operator in ("Relu", "Neg", "Abs") else g.rough(name)


@step(3)
def binary(g, x):
    shape = [size if g.chance(0.15 if axis in x.row_axes else 0.6) else 1 for axis, size in enumerate(x.shape)]
    other = g.other(x) if g.chance(0.7) else g.weights(*shape[g.random.randint(0, x.rank) :])
    return g.node(g.random.choice(["Add", "Sub", "Mul", "Max"]), *g.random.sample([x, other], 2))


@step(2)
def reduce(g, x):
    operator = g.random.choice(["ReduceSum", "ReduceMax", "ReduceMin"])
    since = 13 if operator == "ReduceSum" else 18
    if g.chance(0.1):
        return g.node("Sub", x, g.node(operator, x))
    if g.chance(0.5):
        return g.node("Sub", x, g.with_axes(operator, x, [g.axis(x)], since))
    return g.with_axes(operator, x, [g.axis(x)], since, keepdims=g.random.randint(0, 1))


@step(2)
def normalise(g, x):
    operator = g.random.choice(["Softmax", "LogSoftmax", "LayerNormalization", "CumSum", "Trilu", "Hardmax"])
    axis = g.axis(x)
    if operator == "CumSum":
        return g.node(operator, x, axis, reverse=g.random.randint(0, 1))
    if operator == "Trilu":
        return g.node(operator, x)
    if operator == "LayerNormalization":
        return g.rough(
            g.node(
                operator,
                x,
                np.ones(1, np.float32) if g.chance(0.3) else g.weights(*x.shape[axis:]),
                axis=axis,
                epsilon=1.0,
            )
        )
    return g.rough(g.node(operator, g.exact(x) if operator == "Hardmax" else x, axis=axis))


@step()
def rank(g, x):
    if g.chance(0.5):
        return g.node("Cast", g.node("ArgMax", g.exact(x), axis=g.axis(x), keepdims=g.random.randint(0, 1)), to=FLOAT)
    return g.node("TopK", x, g.size(x, g.axis(x)) if g.chance(0.5) else [1], axis=g.axis(x), outputs=2)


@step(3)
def transpose(g, x):
    return g.node("Transpose", x, perm=g.random.sample(range(x.rank), x.rank))


@step(5)
def reshape(g, x):
    parts = [g.size(x, axis) if axis in x.row_axes or g.chance(0.5) else size for axis, size in enumerate(x.shape)]
    at = g.random.randrange(x.rank)
    match g.random.randrange(6):
        case 0:
            parts[at : at + 2] = [-1]
        case 1:
            parts[at : at + 2] = [g.node("Mul", g.size(x, at), g.size(x, at + 1))]
        case 2:
            parts[at : at + 1] = g.random.sample([-1, g.random.choice([1, 2, 3])], 2)
        case 3:
            parts[at : at + 1] = g.random.sample([g.node("Div", g.size(x, at), [2]), 2], 2)
        case 4:
            g.random.shuffle(parts)
        case 5:
            parts = [0] * at + [-1]
    return g.node("Reshape", x, g.sizes(parts))


@step(3)
def reshape_like(g, x):
    alike = [each for each in g.tensors if each.samples[0].size == x.samples[0].size]
    other = g.use(g.random.choice(alike))
    parts = [g.size(other, axis) for axis in range(other.rank)]
    if g.chance(0.5):
        parts[g.random.randrange(other.rank)] = -1
    return g.node("Reshape", x, g.sizes(parts))


@step(2)
def change_rank(g, x):
    match g.random.randrange(4):
        case 0:
            return g.node("Flatten", x, axis=g.random.randint(0, x.rank))
        case 1:
            return g.with_axes("Squeeze", x, [x.shape.index(1)]) if g.chance(0.7) else g.node("Squeeze", x)
    return g.with_axes("Unsqueeze", x, [g.random.randint(-x.rank - 1, x.rank)])


@step(2)
def cut(g, x):
    axis = g.axis(x)
    if g.chance(0.25):
        names = [g.name(), g.name()]
        g.node("Split", x, axis=axis, outputs=names, **({"num_outputs": 2} if g.opset >= 18 else {}))
        return g.random.choice(names)
    end = g.random.choice([[FAR], [-1], [1], [2], [MANY - 1], [-FAR], g.size(g.other(), g.random.choice([0, -1]))])
    return g.node("Slice", x, [g.random.choice([0, 0, 1, -1, -2])], end, [axis], [g.random.choice([1, 1, 1, 2, -1])])


@step(2)
def join(g, x):
    if g.chance(0.6):
        return g.node("Concat", x, g.other(x), axis=g.axis(x))
    pads = np.zeros((2, x.rank), np.int64)
    pads[:, g.axis(x)] = g.random.choice([(1, 0), (0, 2), (1, -1), (0, 0)])
    return g.node("Pad", x, pads.ravel())


@step(2)
def repeat(g, x):
    other = g.other()
    count = g.size(other, g.random.choice([0, 0, -1])) if g.chance(0.5) else 2
    parts = [1] * x.rank
    parts[g.random.randrange(x.rank)] = count
    match g.random.randrange(4):
        case 0:
            return g.node("Tile", x, g.sizes(parts))
        case 1:
            return g.node("Expand", x, g.sizes(parts))
        case 2:
            return g.node(
                "Add", x, g.node("Tile", g.weights(*[g.random.choice([1, size]) for size in x.shape]), g.sizes(parts))
            )
    axis = g.axis(x)
    token = g.node(
        "Expand", g.weights(1), g.sizes([1 if at == axis % x.rank else g.size(x, at) for at in range(x.rank)])
    )
    return g.node("Concat", token, x, axis=axis)


@step(3)
def multiply(g, x):
    match g.random.randrange(6):
        case 0:
            return g.node("MatMul", x, g.weights(x.shape[-1], *[2][: g.random.randint(0, 1)]))
        case 1:
            return g.node("MatMul", g.weights(2, x.shape[-2]), x)
        case 2:
            swapped = g.node("Transpose", g.other(x), perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
            return g.node("MatMul", *g.random.sample([x, swapped], 2))
        case 3:
            flip = g.random.randint(0, 1)
            return g.node(
                "Gemm", x, g.weights(x.shape[1 - flip], 3), g.weights(g.random.choice([1, 1, 2]), 3), transA=flip
            )
    letters = "abcde"[: x.rank]
    second = "".join(letter if g.chance(0.8) else letter.upper() for letter in letters)
    kept = g.random.sample(sorted(set(letters + second)), g.random.randint(1, x.rank))
    return g.node("Einsum", x, g.other(x), equation=f"{letters},{second}->{''.join(kept)}")


def indices(g, x, bound):
    return g.node("Mod", g.node("Cast", g.node("Abs", g.exact(x)), to=INT64), bound)


@step(3)
def look_up(g, x):
    axis = g.axis(x)
    match g.random.randrange(7):
        case 0:
            return g.node("Gather", x, g.random.choice([0, -1, [0, 0]]), axis=axis)
        case 1:
            return g.node("Gather", g.weights(4, 2), indices(g, x, 4))
        case 2:
            return g.node("Gather", x, indices(g, g.other(), 1 + g.chance(0.5)), axis=axis)
        case 3:
            source = x if g.chance(0.7) else g.weights(*[20] * x.rank)
            return g.node("GatherElements", source, indices(g, g.other(x), g.scalar(x, axis)), axis=axis)
        case 4:
            return g.node(
                "ScatterElements", x, indices(g, x, g.scalar(x, axis)), g.other(x), axis=axis, reduction="add"
            )
        case 5:
            depth = g.random.randint(0, x.rank - 1)
            places = g.node("ArgMax", g.node("Flatten", g.exact(x), axis=1), axis=1)
            return g.node("GatherND", x, g.node("Mod", places, g.scalar(x, depth)), batch_dims=depth)
    return g.node("OneHot", indices(g, x, 3), 3, [0.0, 1.0], axis=g.random.randint(-1, x.rank))


@step(2)
def look_up_by_row(g, x):
    """`x[arange(rows), column]` in the two ways that exporters write it, and some near misses."""
    rows = g.node("Range", 0, g.scalar(x, 0), 1)
    table = g.node("Flatten", x, axis=1)
    width = g.node("Gather", g.node("Shape", table), 1)
    column = g.node("ArgMax", g.node("Flatten", g.exact(g.other(x)), axis=1), axis=1, keepdims=0)
    if g.chance(0.5):
        stride = g.random.choice([width, width, width, 1, 2])
        offset = g.random.choice([column, column, 0, 1, -1])
        flat = g.node("Reshape", table if g.chance(0.8) else g.node("Transpose", table), [-1])
        return g.node("Gather", flat, g.node("Add", g.node("Mul", rows, stride), offset))
    pair = [g.with_axes("Unsqueeze", each, [1]) for each in (rows, column)]
    places = g.node("Concat", *(pair if g.chance(0.8) else pair[::-1]), axis=1)
    if g.chance(0.5):
        return g.node("GatherND", table, places)
    return g.node("ScatterND", table, places, g.node("Cast", g.random.choice([column, column, rows]), to=FLOAT))


@step(2)
def use_a_size(g, x):
    size = g.scalar(x, g.axis(x))
    if g.chance(0.3):
        size = g.node(g.random.choice(["Min", "Max", "Div", "Mod"]), size, g.random.choice([1, 2, MANY]))
    if g.chance(0.5):
        return g.node("Add", x, g.node("Cast", size, to=FLOAT))
    return g.node("Add", x, g.node("Cast", g.node("Range", 0, size, 1), to=FLOAT))


@step(3)
def slide(g, x):
    sides = x.rank - 2
    window = {"strides": [g.random.randint(1, 2)] * sides}
    window |= g.random.choice([{}, {"pads": [1, 0] * sides}, {"pads": [1] * 2 * sides}, {"auto_pad": "SAME_UPPER"}])
    kernel = [g.random.randint(2, 3)] * sides
    match g.random.randrange(7):
        case 0 | 1:
            return g.node("Conv", x, g.weights(2, x.shape[1], *kernel), **window)
        case 2 | 3:
            return g.node("MaxPool", x, kernel_shape=kernel, ceil_mode=g.random.randint(0, 1), **window)
        case 4:
            return g.rough(
                g.node("InstanceNormalization", x, g.weights(x.shape[1]), g.weights(x.shape[1]), epsilon=1.0)
            )
        case 5:
            names = [g.name(), g.name()]
            g.node("MaxPool", g.exact(x), kernel_shape=kernel, outputs=names)
            return g.node("Cast", names[1], to=FLOAT)
    scales = np.ones(x.rank, np.float32)
    scales[g.axis(x)] = g.random.choice([2, 0.5])
    return g.rough(g.node("Resize", x, np.zeros(0, np.float32), scales, mode=g.random.choice(["nearest", "linear"])))


@step()
def recur(g, x):
    operator, gates = g.random.choice([("LSTM", 4), ("GRU", 3), ("RNN", 1)])
    steps = g.node("Transpose", x, perm=[1, 0, 2]) if x.row_axes == [0] and g.chance(0.8) else x
    lengths = None
    if g.chance(0.5):
        longest = g.node("ArgMax", g.with_axes("ReduceSum", g.operand(steps), [2], keepdims=0), axis=0, keepdims=0)
        lengths = g.node("Cast", g.node("Add", longest, g.random.randint(0, 1)), to=TensorProto.INT32)
        g.exact(x)
    names = [g.name(), g.name()]
    weights = [g.weights(2, 2 * gates, width) / 4 for width in (x.shape[2], 2)]
    g.node(operator, steps, *weights, None, lengths, hidden_size=2, direction="bidirectional", outputs=names)
    return g.rough(g.random.choice(names))


@step(2)
def fused(g, x):
    width = x.shape[-1]
    match g.random.randrange(6):
        case 0:
            sums = g.with_axes("ReduceSum", g.exact(x), [2], keepdims=0)
            mask = g.random.choice([g.node("Greater", sums, 0.0), g.node("ArgMax", sums, axis=1, keepdims=0)])
            mask = g.node("Cast", mask, to=TensorProto.INT32)
            return g.rough(
                g.node("com.microsoft:Attention", x, g.weights(width, 6) / 4, g.weights(6), mask, num_heads=1)
            )
        case 1:
            return g.rough(g.node("com.microsoft:MultiHeadAttention", x, g.other(x), x, num_heads=1))
        case 2:
            return g.rough(g.node("com.microsoft:SkipLayerNormalization", x, g.other(x), g.weights(width), epsilon=1.0))
        case 3:
            return g.rough(g.node("ai.onnx.ml:Normalizer", x, norm="L2"))
        case 4:
            return g.node("ai.onnx.ml:LinearRegressor", x, coefficients=g.weights(width).tolist(), intercepts=[1.0])
    if g.chance(0.5):
        return g.node("ai.onnx.ml:ArrayFeatureExtractor", x, [0])
    return g.node("ai.onnx.ml:ArrayFeatureExtractor", g.weights(4), indices(g, x, 4))


@step()
def by_values(g, x):
    if g.chance(0.5):
        return g.node(
            "Add", x, g.node("Cast", g.node("Size", g.node("NonZero", g.node("Equal", x, float(RARE)))), to=FLOAT)
        )
    names = [g.name(), g.name(), g.name()]
    g.node("DynamicQuantizeLinear", g.exact(x), outputs=names)
    return g.rough(g.node("DequantizeLinear", *names))


def shape_keeping(g, x):
    """A step whose result has the shape of `x`, which it knows only by name."""
    match g.random.randrange(4):
        case 0:
            return g.node("CumSum", x, g.axis(g.used[0]))
        case 1:
            return g.node("Sub", x, g.with_axes("ReduceMax", x, [g.axis(g.used[0])], 18))
        case 2:
            return g.node("Slice", x, [-1], [-FAR], [g.axis(g.used[0])], [-1])
    return g.node("Add", x, g.other(g.used[0]))


@step(3)
def gate(g, x):
    """Takes another path only for a rare value, or only in a large batch."""
    if g.chance(0.6):
        is_open = g.node("Equal", g.exact(g.other(x)), float(RARE))
    else:
        is_open = g.node("Greater", g.scalar(x, g.axis(x)), MANY - 1)
    return g.node("Where", is_open, shape_keeping(g, x.name), x)


@step(2)
def branch(g, x):
    if g.chance(0.8):
        condition = g.node(g.random.choice(["Greater", "Less"]), g.scalar(x, g.axis(x)), g.random.choice([1, MANY - 1]))
    else:
        condition = g.node("Equal", g.node("ReduceMax", g.exact(x), keepdims=0), float(RARE))
    paths = [g.subgraph([], lambda: [(shape_keeping(g, x.name), FLOAT)]) for _ in range(2)]
    return g.node("If", condition, then_branch=paths[0], else_branch=paths[1])


@step(2)
def loop(g, x):
    def body(number, goes_on, carried):
        if g.chance(0.6):
            return [(goes_on, BOOL), (shape_keeping(g, carried), FLOAT), (x.name, FLOAT)]
        if g.chance(0.5):
            return [(goes_on, BOOL), (g.node("Concat", carried, x, axis=g.axis(x)), FLOAT), (x.name, FLOAT)]
        return [
            (goes_on, BOOL),
            (g.node("Transpose", carried), FLOAT),
            (g.node("Gather", x, number, axis=g.axis(x)), FLOAT),
        ]

    names = [g.name(), g.name()]
    if g.chance(0.7):
        rounds = g.scalar(x, g.axis(x)) if g.chance(0.5) else 2
        g.node("Loop", rounds, True, x, body=g.subgraph([(INT64, []), (BOOL, []), (FLOAT, None)], body), outputs=names)
    else:
        axis = g.axis(x) % x.rank
        summing = g.subgraph(
            [(FLOAT, None)] * 2, lambda total, part: [(g.node("Add", total, part), FLOAT), (total, FLOAT)]
        )
        first = g.node("Gather", x, 0, axis=axis)
        g.node(
            "Scan",
            first,
            x,
            body=summing,
            num_scan_inputs=1,
            scan_input_axes=[axis],
            scan_output_axes=[axis],
            outputs=names,
        )
    return g.random.choice(names)


@step()
def call(g, x):
    inner = helper.make_node("Softmax", ["from"], ["to"])
    inner.attribute.append(helper.make_attribute_ref("axis", 2))
    name = g.name()
    g.functions.append(helper.make_function("own", name, ["from"], ["to"], [inner], g.opsets(), ["axis"]))
    return g.rough(g.node(f"own:{name}", x, axis=g.axis(x)))


def answer(engine, request):
    try:
        return engine.run(None, request)[0]
    except Exception:  # The engine's errors have no common base.
        return None


def agree(a, b):
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-3, atol=1e-3, equal_nan=True)


def divides(merged, lone):
    """Whether every request would get its lone answer, from all of the merged one or from its stretch of an axis."""
    if merged is None or any(each is None for each in lone):
        return merged is None and any(each is None for each in lone)
    if all(agree(merged, each) for each in lone):
        return True
    others = [{(each.ndim, each.shape[:axis], each.shape[axis + 1 :]) for each in lone} for axis in range(lone[0].ndim)]
    return any(len(shapes) == 1 and agree(merged, np.concatenate(lone, axis)) for axis, shapes in enumerate(others))


def loadable(seed):
    """The first graph from this seed on that the engine loads. Its shape inference refuses about one in 2,000."""
    while True:
        graph = Graph(seed)
        with contextlib.suppress(Exception):
            graph.engine = session(graph.model)
            return graph
        seed += 1 << 32


def mixes(graph, batches=BATCHES, rarities=(0.0, 0.15)):
    """Whether some merged run differs from the lone runs of its members. A failure of only one side is a difference."""
    engine = graph.engine
    for sizes in batches:
        for rarity in rarities:
            requests = [graph.request(rows, rarity * (place % 2)) for place, rows in enumerate(sizes)]
            merged = {name: np.concatenate([each[name] for each in requests]) for name in graph.inputs}
            if not divides(answer(engine, merged), [answer(engine, each) for each in requests]):
                return True
    return False
