"""Calls under jax.jit, in the way that docs/python.md gives."""

import os

import numpy as np
import pytest

import indexattn

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax")
buffer_callback = pytest.importorskip("jax.experimental.buffer_callback").buffer_callback

SCORES = np.float32([[1, 3, 2], [5, 1, 0]])


@pytest.fixture
def stream_of(device):
    """Puts the test's arrays on each device in turn, and finds a callback's stream there."""
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    with jax.default_device(jax.devices(device)[0]):
        yield lambda context: context.stream if device == "cuda" else None


@pytest.mark.parametrize("with_output", [False, True])
@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad])
def test_a_traced_array_is_sent_to_a_callback(transform, with_output):
    indices = np.zeros((2, 1), np.int32) if with_output else None
    scores = SCORES[None] if transform is jax.vmap else SCORES
    with pytest.raises(ValueError, match=r"^topk: scores .*jax\.jit.*buffer_callback"):
        transform(lambda traced: indexattn.topk(traced, k=1, indices=indices))(scores)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_callback_writes_the_results_of_a_jitted_function(stream_of, dtype):
    def select(context, outputs, scores):
        indices, values, workspace = outputs
        launch = {"workspace": workspace, "stream": stream_of(context)}
        indexattn.topk(scores, k=1, indices=indices, values=values, **launch)

    shapes = [((2, 1), "int32"), ((2, 1), dtype), ((1024,), "uint8")]
    call = buffer_callback(select, [jax.ShapeDtypeStruct(*shape) for shape in shapes])
    best = jax.jit(lambda scores: call(2 * scores.astype(dtype))[:2])
    assert [result.tolist() for result in best(SCORES)] == [[[1], [0]], [[6], [10]]]
    assert [result.tolist() for result in best(-SCORES)] == [[[0], [2]], [[-2], [0]]]


def test_a_callback_updates_an_aliased_cache(stream_of):
    def store(context, new_cache, cache, latent, slots):
        indexattn.kv_store(latent, slots=slots, cache=new_cache, stream=stream_of(context))

    cache = jax.numpy.full((3, 3), 7.0)
    call = buffer_callback(store, jax.ShapeDtypeStruct((3, 3), "f4"), input_output_aliases={0: 0})
    updated = jax.jit(call)(cache, SCORES, np.int32([2, 0]))
    assert updated.tolist() == [[5, 1, 0], [7, 7, 7], [1, 3, 2]]
    assert (cache == 7).all()
