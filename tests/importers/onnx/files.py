"""Small ONNX files, written node by node."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

FLOAT = onnx.TensorProto.FLOAT


class Writer:
    """`w.Relu(x)` adds a node and gives its output's name. Other inputs are stored."""

    def __init__(self):
        self.nodes, self.stored, self.draw = [], [], np.random.default_rng(0)

    def random(self, *shape):
        return self.draw.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{op}{len(self.nodes)}_{n}" for n in range(outputs)]
            inputs = [each if isinstance(each, str) else self.store(each) for each in inputs]
            self.nodes.append(helper.make_node(op, inputs, names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def store(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.stored.append(numpy_helper.from_array(array, f"stored{len(self.stored)}"))
        return self.stored[-1].name


def write(body, shape=("n", 4, 7, 8), opset=17, path="model.onnx", kind=FLOAT, **saving):
    w = Writer()
    outputs = body(w, "x")
    outputs = [outputs] if isinstance(outputs, str) else outputs
    ends = [helper.make_tensor_value_info(name, FLOAT, None) for name in outputs]
    image = helper.make_tensor_value_info("x", kind, shape)
    graph = helper.make_graph(w.nodes, "test", [image], ends, w.stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    onnx.save(model, path, **saving)
    return path


def with_metadata(path, **entries):
    model = onnx.load(path)
    helper.set_model_props(model, {f"Image.{key}": value for key, value in entries.items()})
    onnx.save(model, path)
    return path


def in_onnx_runtime(path, images):
    """The first output, in as many runs as the file's batch demands."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    image = session.get_inputs()[0]
    batch = image.shape[0] if isinstance(image.shape[0], int) else 1
    parts = np.split(np.ascontiguousarray(images), len(images) // batch)
    return np.concatenate([session.run(None, {image.name: part})[0] for part in parts])


def keras_style(w, x):
    """As tf2onnx writes it: NHWC, uneven padding, a bias apart, a flatten by rows, a softmax."""
    x = w.Transpose(x, perm=[0, 3, 1, 2])
    x = w.Relu(w.Conv(x, w.random(4, 3, 3, 3), w.random(4), strides=[2, 2], pads=[0, 0, 1, 1]))
    x = w.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER")
    x = w.Reshape(w.Transpose(x, perm=[0, 2, 3, 1]), [-1, 16])
    return w.Softmax(w.Add(w.MatMul(x, w.random(16, 5)), w.random(5)))
