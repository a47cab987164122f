"""Tensors as users pass them: any framework, layout or wrapper gives a clean tensor's result."""

import contextlib
import ctypes

import numpy as np
import pytest

import indexattn

SCORES = np.array([[1, 3, 2]], np.float32)


class Foreign:
    """A producer that offers nothing but the protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Legacy(Foreign):
    """A producer from before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Managed(Foreign):
    """Claims to be in CUDA's managed memory, as CuPy's arrays are under malloc_managed."""

    DEVICE_TYPE = 13

    def __dlpack__(self, stream=None):
        self.stream = stream
        capsule = self.array.__dlpack__()
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int32.from_address(tensor + 8).value = self.DEVICE_TYPE
        return capsule

    def __dlpack_device__(self):
        return self.DEVICE_TYPE, 0


def test_the_result_is_in_the_callers_framework(put):
    scores = put(SCORES)
    best = indexattn.topk(scores, k=2)
    assert type(best) is type(scores)
    assert best.device == scores.device
    assert best.tolist() == [[1, 2]]


def test_a_view_may_start_inside_its_buffer(put):
    assert indexattn.topk(put(np.float32([[9, 8, 1, 3, 2]]))[:, 2:], k=1).tolist() == [[1]]


@pytest.mark.parametrize("row_stride", [0, 1, 3, 999, -5])
def test_the_stride_of_a_single_row_does_not_matter(row_stride):
    scores = np.lib.stride_tricks.as_strided(SCORES, strides=(4 * row_stride, 4))
    assert indexattn.topk(scores, k=1).tolist() == [[1]]


def test_no_rows_is_a_success(put):
    assert tuple(indexattn.topk(put(np.zeros((0, 3), np.float32)), k=2).shape) == (0, 2)


def test_an_input_with_strided_rows_is_copied(put):
    transposed = put(np.float32([[1, 6], [3, 5], [2, 4]])).T
    assert indexattn.topk(transposed, k=1).tolist() == [[1], [0]]


@pytest.mark.parametrize("framework", ["numpy", "cupy"])
def test_a_reversed_view_is_an_input(framework, request):
    if framework == "cupy":
        request.getfixturevalue("gpu")
    scores = pytest.importorskip(framework).array([[1, 3, 2, 0], [5, 1, 0, 0]], "float32")
    assert indexattn.topk(scores[::-1], k=1).tolist() == [[0], [1]]
    assert indexattn.topk(scores[:, ::-1], k=1).tolist() == [[2], [3]]


def test_an_output_with_strided_rows_is_refused_rather_than_copied(put):
    key = put(np.ones((2, 4), np.float32))
    with pytest.raises(ValueError, match="index_key: out"):
        indexattn.index_key(key, out=put(np.zeros((4, 2), np.float32)).T)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_may_have_either_width_and_any_stride(put, dtype):
    scores = put(np.float32([[1, 2, 3], [1, 2, 3]]))
    row_lens = put(np.array([2, 99, 1, 99], dtype))[::2]
    assert indexattn.topk(scores, k=1, row_lens=row_lens).tolist() == [[1], [0]]


def test_uint32_is_read_as_int32s_bits(put):
    indices, table = put(np.uint32([[3, 0xFFFFFFFF]])), put(np.uint32([[5, 7]]))
    assert indexattn.map_indices(indices, page_table=table, page_size=2).tolist() == [[15, -1]]


def test_a_latent_may_carry_a_head_of_one(put):
    latent, rope_key = put(np.float32([[[1, 2]]])), put(np.float32([[[3]]]))
    cache = put(np.zeros((2, 3), np.float32))
    indexattn.kv_store(latent, rope_key=rope_key, slots=put(np.int32([1])), cache=cache)
    assert cache.tolist() == [[0, 0, 0], [1, 2, 3]]


def test_a_read_only_array_is_an_input_but_not_an_output():
    assert indexattn.topk(np.broadcast_to(SCORES, (2, 3)), k=1).tolist() == [[1], [1]]
    frozen = np.zeros((1, 1), np.int32)
    frozen.flags.writeable = False
    for indices in (frozen, Foreign(frozen)):
        with pytest.raises(ValueError, match=r"topk: indices .*read-only"):
            indexattn.topk(SCORES, k=1, indices=indices)
    assert frozen == 0


def test_arrays_that_dlpack_cannot_describe_work_as_inputs():
    packed = np.zeros((1, 3), [("flag", "u1"), ("score", "f4")])
    packed["score"] = SCORES
    swapped = SCORES.astype(">f4")
    for scores in (packed["score"], swapped):
        assert indexattn.topk(scores, k=1, outputs="values").tolist() == [[3]]
    with pytest.raises(ValueError, match="topk: values"):
        indexattn.topk(SCORES, k=3, values=swapped)


def test_numpy_takes_and_returns_ml_dtypes():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    values = indexattn.topk(SCORES.astype(ml_dtypes.bfloat16), k=1, outputs="values")
    assert values.dtype == ml_dtypes.bfloat16
    assert values.astype(np.float32) == 3

    query = np.ones((1, 1, 128), ml_dtypes.bfloat16)
    codes, weights = indexattn.index_query(query, head_weights=SCORES[:, :1], weight_scale=1)
    assert codes.dtype == ml_dtypes.float8_e4m3fn
    keys = np.full((1, 128), 2, ml_dtypes.float8_e4m3fn)
    scores = indexattn.index_scores(codes, weights=weights, row_lens=np.int32([1]), keys=keys)
    np.testing.assert_allclose(scores, [[256]], rtol=1e-5)


def test_a_parameter_is_an_input(device):
    torch = pytest.importorskip("torch")
    gamma = torch.nn.Parameter(torch.full((2,), 3.0, device=device))
    with pytest.warns(UserWarning, match="index_key: a parameter requires grad"):
        out = indexattn.index_key(torch.tensor([[0.0, 2.0]], device=device), gamma=gamma)
    assert not out.requires_grad
    torch.testing.assert_close(out.cpu(), torch.tensor([[-3.0, 3.0]]))
    with pytest.raises(RuntimeError, match="no gradients"):
        indexattn.index_key(out.requires_grad_(), gamma=gamma).sum().backward()


def test_a_torch_without_the_exchange_api_works(device):
    torch = pytest.importorskip("torch")

    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    scores = torch.arange(1 << 17, device=device).float()[None].requires_grad_()
    assert indexattn.topk(scores.as_subclass(Older), k=1).tolist() == [[(1 << 17) - 1]]


def test_a_conjugated_view_keeps_its_sign(device):
    torch = pytest.importorskip("torch")
    conjugate = torch.tensor([[1j], [2j]], device=device).conj()
    (rows,) = indexattn.gather_rows(torch.tensor([1], device=device), sources=[conjugate])
    assert rows.tolist() == [[-2j]]
    assert indexattn.topk(conjugate.imag, k=1, outputs="values").tolist() == [[-1], [-2]]
    with pytest.raises(ValueError, match=r"topk: values .*negated"):
        indexattn.topk(torch.ones(2, 1, device=device), k=1, values=conjugate.imag)


def test_a_tensor_with_no_memory_is_refused_by_name():
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match=r"^topk: scores .*meta$"):
        indexattn.topk(torch.ones(1, 3, device="meta"), k=1)


@pytest.mark.parametrize("producer", [Foreign, Legacy])
def test_any_dlpack_producer_works(producer):
    best = np.zeros((1, 1), np.int32)
    indexattn.topk(producer(np.float32([[1, 0, 3, 0, 2]])[:, ::2]), k=1, indices=producer(best))
    assert best == 1


def test_managed_memory_is_for_the_gpu():
    scores, best = Managed(np.zeros((0, 3), np.float32)), Managed(np.zeros((0, 1), np.int32))
    with contextlib.suppress(RuntimeError):  # Where there is no GPU.
        indexattn.topk(scores, k=1, indices=best, stream=0)
    assert scores.stream == 1  # DLPack's number for the default stream.


def test_frameworks_mix_in_one_call():
    torch = pytest.importorskip("torch")
    best = torch.zeros(1, 1, dtype=torch.int32)
    indexattn.topk(SCORES, k=1, indices=best)
    assert best.item() == 1


def test_jax_arrays_are_inputs_only():
    jax = pytest.importorskip("jax")
    cpu = jax.devices("cpu")[0]
    scores = jax.device_put(SCORES, cpu).astype("bfloat16")
    best, values = indexattn.topk(scores, k=1, outputs=("indices", "values"))
    assert (best.tolist(), values.astype(np.float32).tolist()) == ([[1]], [[3]])
    with pytest.raises(ValueError, match=r"topk: indices .*read-only"):
        indexattn.topk(scores, k=1, indices=jax.device_put(best, cpu))
