"""indexattn.torch: the registered operators under torch.compile."""

import pytest

import indexattn

torch = pytest.importorskip("torch")
registered = pytest.importorskip("indexattn.torch")

PAGE_SIZE, TOKENS, K = 16, 64, 8


def make_inputs(device, rows=2):
    generator = torch.Generator().manual_seed(rows)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device, torch.bfloat16)

    slots = torch.arange(rows * TOKENS, dtype=torch.int32, device=device)
    return {
        "seq_lens": torch.arange(TOKENS, TOKENS - rows, -1, dtype=torch.int32, device=device),
        "slots": slots,
        "index_key": normal(rows * TOKENS, 128),
        "index_query": normal(rows, 4, 128),
        "head_weights": normal(rows, 4),
        "latent": normal(rows * TOKENS, 32),
        "state": normal(1, 7, 32),
        "query": normal(rows, 4, 32),
        "index_cache": slots.new_zeros(len(slots) // PAGE_SIZE, 132 * PAGE_SIZE, dtype=torch.uint8),
        "kv_cache": slots.new_zeros(len(slots), 32, dtype=torch.bfloat16),
    }


def on_entries(ops, t, row_lens):
    rows = torch.empty_like(t["latent"])
    ops.kv_load(t["kv_cache"], slots=t["slots"], latent=rows)
    ops.norm_rope(rows, rms=True, out=rows)
    entries = ops.compress(
        rows,
        ratio=2,
        positions=t["slots"],
        row_requests=torch.zeros_like(t["slots"]),
        state_table=t["slots"].new_zeros(1, 1),
        value_state=t["state"],
    )
    return [ops.norm_rope(entries, rms=True), ops.expand_indices(row_lens, window=K)]


def every_operator(ops, t):
    row_lens, table = ops.batch_metadata(
        t["seq_lens"],
        req_to_token=t["slots"].view(-1, TOKENS),
        page_size=PAGE_SIZE,
        outputs=("row_lens", "page_table"),
    )
    ops.index_key(t["index_key"], slots=t["slots"], cache=t["index_cache"], scale_format="pow2")
    ops.kv_store(t["latent"], slots=t["slots"], cache=t["kv_cache"])
    codes, weights = ops.index_query(
        t["index_query"], head_weights=t["head_weights"], weight_scale=1
    )
    keys = {
        "weights": weights,
        "row_lens": row_lens,
        "cache": t["index_cache"],
        "page_table": table,
    }
    picks = ops.topk(ops.index_scores(codes, **keys), k=K, row_lens=row_lens)
    mapped = ops.map_indices(picks, page_table=table, page_size=PAGE_SIZE)
    selected = ops.index_select(codes, **keys, k=K)
    attend = {"scale": 0.25, "outputs": ("out", "lse")}
    sparse = ops.sparse_attention(
        t["query"], cache=t["kv_cache"], slots=selected, value_dim=32, **attend
    )
    ones = torch.ones_like(row_lens)
    dense = ops.extend_attention(
        t["query"], key=t["query"], value=t["query"], seq_lens=ones, extend_lens=ones, **attend
    )
    outs, lses = torch.stack([sparse[0], dense[0]]), torch.stack([sparse[1], dense[1]])
    merged = ops.merge_attention(outs, lses=lses)
    return [
        *on_entries(ops, t, row_lens),
        mapped,
        merged,
        *ops.gather_rows(ones, sources=[merged, selected]),
    ]


def assert_matches_eager(function, inputs):
    expected_inputs = {name: tensor.clone() for name, tensor in inputs.items()}
    expected = every_operator(indexattn, expected_inputs)
    torch.testing.assert_close(function(inputs), expected, rtol=0, atol=0)
    torch.testing.assert_close(inputs, expected_inputs, rtol=0, atol=0)


def through_torch(inputs):
    return every_operator(registered, inputs)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_every_operator_is_registered(device):
    assert registered.__all__ == indexattn.operators.__all__
    assert_matches_eager(through_torch, make_inputs(device))


def test_a_whole_graph_compiles_for_any_batch(device):
    compiled = torch.compile(through_torch, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_matches_eager(compiled, make_inputs(device, rows=3))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches_eager(compiled, make_inputs(device, rows=5))


def test_inductor_keeps_the_writes(device):
    assert_matches_eager(torch.compile(through_torch, fullgraph=True), make_inputs(device))


@pytest.mark.usefixtures("gpu")
def test_cuda_graphs_replay_with_new_lengths():
    inputs = make_inputs("cuda")
    for tensor in inputs.values():
        torch._dynamo.mark_static_address(tensor)
    compiled = torch.compile(through_torch, fullgraph=True, mode="reduce-overhead")
    with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
        for length in (TOKENS, 3, 40, 17):
            inputs["seq_lens"].fill_(length)
            torch.compiler.cudagraph_mark_step_begin()
            assert_matches_eager(compiled, inputs)


def test_schemas_declare_what_is_written(device):
    scores = torch.randn(2, 9, device=device)
    indices = torch.zeros(2, 3, dtype=torch.int32, device=device)
    faults = torch.zeros(2, dtype=torch.int64, device=device)
    arguments = {"row_lens": torch.full_like(faults, 10), "indices": indices, "faults": faults}
    results = torch.library.opcheck(torch.ops.indexattn.topk.default, (scores, 3), arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_parameters_compile_as_inputs():
    gamma = torch.nn.Parameter(torch.full((2,), 3.0))
    compiled = torch.compile(
        lambda key: registered.index_key(key, gamma=gamma), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(compiled(torch.tensor([[0.0, 2.0]])), torch.tensor([[-3.0, 3.0]]))


def test_wrong_keywords_are_named():
    with pytest.raises(TypeError, match="topk: k is required"):
        registered.topk(torch.ones(1, 3))
    with pytest.raises(TypeError, match="topk: stream is unknown"):
        registered.topk(torch.ones(1, 3), k=1, stream=0)
    with pytest.raises(ValueError, match="needs an output"):
        torch.ops.indexattn.topk(torch.ones(1, 3), 1)


def test_workspace_size_takes_the_registered_functions(torch_device):
    query = torch.ones(1, 1, 4)
    arguments = {"weights": query[..., 0], "row_lens": torch.tensor([1]), "keys": query[0], "k": 1}
    expected = indexattn.workspace_size(indexattn.index_select, query, **arguments)
    assert indexattn.workspace_size(registered.index_select, query, **arguments) == expected


def test_an_argument_given_twice_is_refused():
    with pytest.raises(TypeError, match="scores"):
        registered.topk(torch.ones(1, 3), scores=torch.ones(1, 3), k=1)


def test_a_size_may_be_symbolic():
    compiled = torch.compile(
        lambda scores: registered.topk(scores, k=scores.shape[1] // 2),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    assert compiled(torch.ones(3, 8)).shape == (3, 4)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(torch.ones(3, 12)).shape == (3, 6)


def test_an_exported_size_stays_symbolic():
    class AllButTwo(torch.nn.Module):
        def forward(self, scores):
            return registered.topk(scores, k=scores.shape[1] - 2)

    shapes = ({1: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(AllButTwo(), (torch.ones(3, 8),), dynamic_shapes=shapes)
    assert program.module()(torch.ones(3, 12)).shape == (3, 10)
