"""A framework takes turns with JAX, under 8 GiB: turns_with_jax.py FRAMEWORK alone|with-jax.

It prints the result of each of the framework's turns, and the most that the framework had on the
shared allocator. A turn takes at least 3 GiB, and JAX's takes 5.5.
"""

import gc
import json
import os
import sys

import numpy

GIB = 1 << 30
held = []


def note_held(framework):
    if ours := sys.modules.get("tranche"):
        held.append(ours.stats().devices[0].by_framework.get(framework, 0))


def jax_fills():
    # Tuning a kernel would take a second copy of its input.
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    import jax

    words = jax.jit(lambda: jax.numpy.arange(11 * GIB // 8, dtype="int32") % 8)()
    assert (int(words.min()), int(words.max())) == (0, 7) and words.device.platform == "gpu"


def tensorflow():
    """Trains a small network, beside a large tensor."""
    import tensorflow as tf

    assert tf.config.list_physical_devices("GPU")
    keras, chance = tf.keras, numpy.random.default_rng(0)
    keras.utils.set_random_seed(0)
    tf.config.experimental.enable_op_determinism()
    inputs = chance.normal(size=(4096, 64)).astype("float32")
    targets = inputs @ chance.normal(size=(64, 4)).astype("float32")
    large = tf.fill([3 * GIB // 4], 7.0)
    model = keras.Sequential([keras.layers.Dense(256, "relu"), keras.layers.Dense(4)])
    model.compile(keras.optimizers.SGD(0.01), "mse", jit_compile=False)
    losses = model.fit(inputs, targets, 256, 6, verbose=0, shuffle=False).history["loss"]
    note_held("tensorflow")
    assert losses[-1] < losses[0] / 2 and "GPU" in large.device and tf.reduce_min(large) == 7
    return losses


def tensorrt():
    """Builds and runs an engine of two layers, between which lie 3 GiB."""
    import cupy
    import tensorrt as trt

    rows, chance = 3 * GIB // (4 * 8192), numpy.random.default_rng(0)
    # Small whole numbers give the same sums whichever kernels the builder picks.
    weights = [
        chance.integers(-1, 2, shape).astype("float32") for shape in ((16, 8192), (8192, 16))
    ]
    logger = trt.Logger(trt.Logger.WARNING)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    tensor, plain = network.add_input("in", trt.float32, (rows, 16)), trt.MatrixOperation.NONE
    for matrix in weights:
        constant = network.add_constant(matrix.shape, trt.Weights(matrix)).get_output(0)
        tensor = network.add_matrix_multiply(tensor, plain, constant, plain).get_output(0)
        tensor = network.add_activation(tensor, trt.ActivationType.RELU).get_output(0)
    tensor.name = "out"
    network.mark_output(tensor)
    plan = builder.build_serialized_network(network, builder.create_builder_config())
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    context = engine.create_execution_context()

    inputs = chance.integers(-1, 2, (rows, 16)).astype("float32")
    buffers = {"in": cupy.asarray(inputs), "out": cupy.empty((rows, 16), "float32")}
    for name, buffer in buffers.items():
        context.set_tensor_address(name, buffer.data.ptr)
    with cupy.cuda.Stream() as stream:
        assert context.execute_async_v3(stream.ptr)
        outputs = buffers["out"].get()
    note_held("tensorrt")
    expected = ((inputs[-64:] @ weights[0]).clip(0) @ weights[1]).clip(0)
    assert numpy.array_equal(outputs[-64:], expected)
    return outputs.sum(dtype="float64")


def cudf():
    """Joins two tables."""
    import cudf
    import cupy

    rows = 70_000_000
    left = cudf.DataFrame({"key": cupy.arange(rows), "left": cupy.arange(rows) % 1000})
    right = cudf.DataFrame({"key": cupy.arange(0, 2 * rows, 2), "right": cupy.arange(rows) % 7})
    joined = left.merge(right, on="key")
    note_held("rmm")
    assert len(joined) == rows // 2
    return [int(joined[column].sum()) for column in ("left", "right")]


if __name__ == "__main__":
    results = []
    for _ in range(2):
        results.append(globals()[sys.argv[1]]())
        gc.collect()
        if sys.argv[2] == "with-jax":
            jax_fills()
    print(json.dumps({"results": results, "held": held}))
