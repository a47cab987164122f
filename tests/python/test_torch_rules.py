"""What torch expects of code that touches its tensors: data, gradients, versions and tracers."""

import warnings

import pytest

import indexattn

torch = pytest.importorskip("torch")
registered = pytest.importorskip("indexattn.torch")

NO_GRADIENTS = "indexattn's operators have no gradients"


@pytest.fixture(params=[indexattn, registered], ids=["plain", "registered"])
def ops(request):
    return request.param


def example_calls():
    """Each operator's inputs and scalars, and every output that can go with them."""
    ones, lens, index = torch.ones, torch.tensor([1, 1]), torch.tensor([[0], [1]])

    def integers(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    rope = {"cos_sin": ones(2, 2), "positions": lens, "rope": "half"}
    scoring = {"query": ones(2, 1, 4), "weights": ones(2, 1), "row_lens": lens, "keys": ones(2, 4)}
    scoring["key_scales"] = ones(2)
    attending = {"query": ones(2, 1, 4), "scale": 1, "sinks": ones(1)}
    attended = {"out": ones(2, 1, 4), "lse": ones(2, 1)}
    picked = {"indices": integers(2, 1), "values": ones(2, 1)}
    return {
        "batch_metadata": ({"seq_lens": lens}, {"row_lens": integers(2)}),
        "gather_rows": ({"indices": lens, "sources": [ones(2, 3)]}, {"outputs": [ones(2, 3)]}),
        "index_key": (
            {"key": ones(2, 4), "gamma": ones(4), "beta": ones(4), "slots": index[:, 0], **rope},
            {"out": ones(2, 4), "cache": torch.zeros(1, 16, dtype=torch.uint8)},
        ),
        "index_query": (
            {"query": ones(2, 1, 4), "head_weights": ones(2, 1), "weight_scale": 1, **rope},
            {"out": ones(2, 1, 4), "weights": ones(2, 1)},
        ),
        "index_scores": (scoring, {"scores": ones(2, 2)}),
        "index_select": ({**scoring, "k": 1}, picked),
        "topk": ({"scores": ones(2, 3), "k": 1, "row_lens": lens}, picked),
        "map_indices": (
            {"indices": index, "page_table": index, "page_size": 2},
            {"slots": integers(2, 1)},
        ),
        "kv_store": (
            {"latent": ones(2, 2), "rope_key": ones(2, 2), "slots": index[:, 0]},
            {"cache": ones(2, 4)},
        ),
        "sparse_attention": (
            {**attending, "cache": ones(2, 4), "slots": index, "value_dim": 4},
            attended,
        ),
        "extend_attention": (
            {**attending, "key": ones(2, 1, 4), "value": ones(2, 1, 4)}
            | {"seq_lens": lens, "extend_lens": lens},
            attended,
        ),
        "merge_attention": ({"outs": ones(3, 2, 1, 4), "lses": ones(3, 2, 1)}, attended),
    }


each_operator = pytest.mark.parametrize("name", example_calls())


def tensors_of(arguments):
    found = {key: value[0] if type(value) is list else value for key, value in arguments.items()}
    return {key: value for key, value in found.items() if isinstance(value, torch.Tensor)}


def replaced(arguments, key, tensor):
    return {**arguments, key: [tensor] if type(arguments[key]) is list else tensor}


def at_an_offset(tensor):
    """A copy that starts well past the first page of its storage."""
    return tensor.expand(5000, *tensor.shape).clone()[-1]


def freed(tensor):
    view = at_an_offset(tensor)
    view.untyped_storage().resize_(0)
    return view


def fake(tensor):
    mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
    return mode.from_tensor(at_an_offset(tensor))


@each_operator
@pytest.mark.parametrize(
    ("emptied", "cause"), [(freed, "freed"), (fake, "FakeTensor"), (lambda t: t.to("meta"), "meta")]
)
def test_any_one_tensor_without_data_is_named(ops, name, emptied, cause, torch_device):
    inputs, outputs = example_calls()[name]
    arguments = inputs | outputs
    for key, tensor in tensors_of(arguments).items():
        with pytest.raises(ValueError, match=f"^{name}: {key} .*{cause}"):
            getattr(ops, name)(**replaced(arguments, key, emptied(tensor)))


@pytest.mark.parametrize("emptied", [fake, lambda tensor: tensor.to("meta")])
def test_a_registered_call_with_no_data_at_all_gives_shapes(emptied):
    assert registered.topk(emptied(torch.ones(2, 5)), k=3).shape == (2, 3)


def test_an_empty_tensor_needs_no_data(ops):
    assert ops.topk(freed(torch.ones(2, 3))[2:], k=1).shape == (0, 1)


def test_a_dtensor_is_told_what_to_pass():
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

    distributed = torch.distributed
    fake_group = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    distributed.init_process_group("fake", rank=0, world_size=1, store=fake_group.FakeStore())
    try:
        whole = DTensor.from_local(torch.eye(99), init_device_mesh("cpu", (1,)), [Replicate()])
        for scores in (whole, whole[1:], whole[98:]):
            with pytest.raises(ValueError, match=r"^topk: scores has no data.*to_local"):
                indexattn.topk(scores, k=1)
        assert indexattn.topk(whole[98:].to_local(), k=1).item() == 98
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("name", sorted(example_calls().keys() - {"batch_metadata", "map_indices"}))
def test_backward_raises_from_any_float_input_to_any_float_output(ops, name, torch_device):
    def floats(arguments):
        return [key for key, t in tensors_of(arguments).items() if t.is_floating_point()]

    inputs, expected = example_calls()[name]
    getattr(indexattn, name)(**inputs, **expected)
    for source in floats(inputs):
        for result in floats(expected):
            inputs, outputs = example_calls()[name]
            trained = tensors_of(inputs)[source].requires_grad_()
            getattr(ops, name)(**inputs, **outputs)
            torch.testing.assert_close(outputs, expected, rtol=0, atol=0)
            with pytest.raises(RuntimeError, match=f"^{name}: {NO_GRADIENTS}"):
                (tensors_of(outputs)[result].sum() + trained.sum()).backward()


def residual(ops, query):
    attention = {"cache": torch.ones(2, 4), "slots": torch.tensor([[0, 1]])}
    return ops.sparse_attention(query, **attention, scale=1, value_dim=4) + query


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_call_runs_forward_and_raises_backward(backend):
    torch.compiler.reset()
    compiled = torch.compile(residual, fullgraph=True, backend=backend)
    out = compiled(registered, torch.ones(1, 1, 4, requires_grad=True))
    assert out.tolist() == [[[2, 2, 2, 2]]]
    with pytest.raises(RuntimeError, match=NO_GRADIENTS):
        out.sum().backward()


def test_training_around_a_call_works(ops):
    scores = torch.tensor([[1.0, 3, 2]], requires_grad=True)
    picks = ops.topk(scores, k=1)
    with torch.no_grad():
        constant = ops.topk(scores, k=1, outputs="values")
    detached = ops.topk(scores.detach(), k=1, outputs="values")
    (scores.gather(1, picks.long()) * constant * detached).sum().backward()
    assert scores.grad.tolist() == [[0, 9, 0]]


def test_an_overwritten_output_loses_its_old_gradient(ops):
    values = torch.ones(1, 1, requires_grad=True) * 2
    ops.topk(torch.ones(1, 3), k=1, values=values)
    with pytest.raises(RuntimeError, match=NO_GRADIENTS):
        values.sum().backward()


@pytest.mark.parametrize(
    "make_cache",
    [
        lambda: torch.zeros(2, 1, 2).unbind()[1],
        torch.no_grad()(lambda: torch.zeros(2, 1, 2)[1]),
        torch.inference_mode()(lambda: torch.zeros(1, 2)),
        lambda: torch.nn.Parameter(torch.zeros(1, 2)),
    ],
    ids=["unbound", "no_grad", "inference", "parameter"],
)
def test_an_output_that_can_keep_no_history_is_written_with_a_warning(ops, make_cache):
    cache, latent, slots = make_cache(), torch.ones(1, 2), torch.tensor([0])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ops.kv_store(latent, slots=slots, cache=cache)
    with pytest.warns(UserWarning, match="kv_store: an input requires grad"):
        ops.kv_store(3 * latent.requires_grad_(), slots=slots, cache=cache)
    assert cache.tolist() == [[3, 3]]


def test_a_forward_mode_tangent_is_refused(ops):
    forward_ad, scores = torch.autograd.forward_ad, torch.tensor([[1.0, 3, 2]])
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(scores, torch.ones(1, 3))
        assert ops.topk(dual, k=1).item() == 1
        assert ops.topk(scores, k=1, outputs="values").item() == 3
        with pytest.raises(RuntimeError, match=f"^topk: {NO_GRADIENTS}"):
            ops.topk(dual, k=1, outputs="values")


@each_operator
def test_torch_sees_every_write_and_no_other(ops, name, torch_device):
    inputs, outputs = example_calls()[name]
    getattr(ops, name)(**inputs, **outputs)
    assert all(tensor._version == 0 for tensor in tensors_of(inputs).values())
    assert all(tensor._version > 0 for tensor in tensors_of(outputs).values())


@pytest.mark.parametrize("slot", [0, 9], ids=["sound", "faulty"])
def test_a_store_into_a_saved_tensor_is_torchs_in_place_error(ops, slot):
    weight, cache = torch.ones(2, 2, requires_grad=True), torch.zeros(2, 2)
    loss = (weight * cache).sum()
    try:
        ops.kv_store(torch.ones(2, 2), slots=torch.tensor([1, slot]), cache=cache)
    except indexattn.FaultError:
        assert slot == 9
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_refused_call_and_a_size_query_write_nothing(ops):
    indices = torch.zeros(1, 1, dtype=torch.int32)
    with pytest.raises(ValueError, match="indices"):
        ops.topk(torch.ones(1, 3), k=2, indices=indices)
    indexattn.workspace_size(ops.topk, torch.ones(1, 3), k=1, indices=indices)
    assert indices._version == 0


class Best(torch.nn.Module):
    def __init__(self, topk):
        super().__init__()
        self.topk = topk

    def forward(self, scores):
        return self.topk(scores, k=1)


def make_fx(**options):
    from torch.fx.experimental import proxy_tensor

    return lambda module, example: proxy_tensor.make_fx(module, **options)(*example)


TRACERS = {
    "jit": torch.jit.trace,
    "make_fx": make_fx(),
    "make_fx before dispatch": make_fx(pre_dispatch=True),
    "make_fx with fakes": make_fx(tracing_mode="fake"),
    "export": lambda module, example: torch.export.export(module, example).module(),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_is_sent_to_the_registered_function_which_it_sees(tracer):
    scores = torch.tensor([[1.0, 3, 2], [5, 1, 0]])
    with pytest.raises(RuntimeError, match=r"call indexattn\.torch\.topk"):
        TRACERS[tracer](Best(indexattn.topk), (scores,))
    assert TRACERS[tracer](Best(registered.topk), (scores,))(-scores).tolist() == [[0], [2]]


def test_a_mode_that_records_no_graph_is_no_tracer():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        assert indexattn.topk(torch.tensor([[1.0, 3, 2]]), k=1).item() == 1
