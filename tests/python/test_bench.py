import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

import indexattn
from bench import cases, pages, report, results
from bench.__main__ import main

ROOT = Path(__file__).parents[2]
SMALL_CASES = [
    "layer 2x1x2560 heads=4",
    "topk 2x1x3000 clustered k=512 width=4000",
    "index_scores 3x2x2000 index_heads=32 log_uniform",
    "index_select 1x3x3000",
    "sparse_attention 1x2x3000 heads=4 bf16",
    "sparse_attention 3x1x2304 heads=4 fp8 no_rope page=192 after_index_keys live=2",
    "two_pools 2x2x2048 heads=4 k=64 bf16",
    "grouped_heads 2x1x1024 heads=8 k=256",
    "two_pools 2x1x2048 heads=4 k=64",
    "two_pools 1x3x2048 heads=4 k=64 v41",
    "byte_prefill 1x3x2304 heads=4",
    "selected_dense 1x96x96 heads=2 k=16",
    "extend_attention 1x64x64 heads=8",
    "extend_attention 2x9x128 heads=8 window=32",
    "extend_attention 2x1x128 heads=8",
    "batch_metadata 2x4x256 verify token_table",
    "batch_metadata 2x4x2048 extend trim",
    "gather_rows 3x1",
    "index_key 1x70",
    "norm_rope 2x3 heads=2",
    "compress 2x5",
    "compress 2x1 ratio=128",
    "expand_indices 2x1 window=16",
    "expand_indices 2x3 k=8",
    "kv_store 3x1 nvfp4",
    "kv_load 1x70 fp8",
]


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_the_lists_compare_only_with_listed_cases(device_type):
    listed = cases.listed(device_type)
    assert {name for case in listed.values() for name in case.versus} <= listed.keys()
    assert all(bool(case.versus) == ("at_most" in case.targets) for case in listed.values())


def test_every_operator_is_timed_and_a_case_without_data_is_skipped(device, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("bench.timing._CPU_ROUNDS", (1, 1))
    monkeypatch.setattr("bench.peers._MATMUL_SIZE", 64)
    monkeypatch.setattr("bench.data._MOST_COPIES", 2)
    flags = [f"--case={name}" for name in [*SMALL_CASES, "topk 1x1x8192 real"]]
    assert main([*flags, "--device", device, "--json", str(tmp_path / "run.json")]) == 0
    (run,) = json.loads((tmp_path / "run.json").read_text())
    assert list(run["times"]) == SMALL_CASES
    assert run["skipped"] == {"topk 1x1x8192 real": "it needs --selection"}
    assert len(run["peer_times"]["extend_attention 1x64x64 heads=8"]) == 1


def nudge(output):
    """Makes one number of every row wrong."""
    if output.is_floating_point():
        output.flatten(1)[:, 0] += output.nan_to_num().abs().max()
    else:
        output[:, 0] += 1


@pytest.mark.parametrize("name", SMALL_CASES)
def test_a_check_refuses_a_result_that_is_missing_or_a_little_wrong(name):
    torch = pytest.importorskip("torch")
    from bench import checks, data, workloads

    torch.manual_seed(0)
    case = cases.parse(name)
    (arguments,) = workloads.BUILDERS[case.operator](case, data.Data(torch.device("cpu"), None))
    last = arguments.get("attend", arguments)

    def a_little_wrong():
        workloads.operator_of(case)(**arguments)
        if case.operator in ("index_key", "kv_store"):
            last["cache"].copy_(last["cache"].flatten(1).roll(4, 1).view_as(last["cache"]))
            return
        names = ("outputs", "out", "latent", "slots", "scores", "page_table")
        output = next(last[name] for name in names if name in last)
        nudge(output[0] if isinstance(output, list) else output)

    workloads.operator_of(case)(**arguments)
    for run in (lambda: None, a_little_wrong):
        with pytest.raises(checks.Wrong):
            checks.CHECKS[case.operator](run, **arguments)


def test_a_selection_of_the_wrong_keys_fails_the_run(monkeypatch, capsys, tmp_path):
    pytest.importorskip("torch")
    select, name = indexattn.index_select, "index_select 1x1x3000"
    monkeypatch.setattr("bench.timing._CPU_ROUNDS", (1, 1))
    monkeypatch.setattr(
        indexattn, "index_select", lambda weights, **rest: select(weights=weights + 2e-5, **rest)
    )
    assert main(["--case", name, "--device=cpu", "--json", str(tmp_path / "run.json")]) == 1
    assert f"{name}: FAILED, row 0 left out a key" in capsys.readouterr().out
    assert list(results.load([tmp_path / "run.json"])[0].failed) == [name]


@pytest.mark.parametrize("peer", ["torch operators", "DeepGEMM + FlashInfer + FlashMLA"])
def test_the_peers_of_the_layer_compute_the_same_layer(peer, monkeypatch):
    torch = pytest.importorskip("torch")
    from bench import data, peers, workloads

    # The adapters stand in for the libraries whose call forms they have.
    monkeypatch.setattr(
        peers, "library", lambda name: pytest.importorskip(f"indexattn.compat.{name}")
    )
    monkeypatch.setattr(peers, "_cpu_product_dtype", lambda: torch.float32)
    torch.manual_seed(0)
    case = cases.parse("layer 2x1x2560 heads=4")
    (arguments,) = workloads.BUILDERS["layer"](case, data.Data(torch.device("cpu"), None))
    theirs = next(each for each in peers.PEERS if each.name == peer).bind(case, arguments)()
    theirs = theirs[0][:, 0, :4] if isinstance(theirs, tuple) else theirs
    workloads.operator_of(case)(**arguments)
    ours = arguments["attend"]["out"].float()
    assert (ours - theirs).norm() / ours.norm() < 5e-3


def h100(times, **rest):
    return results.Run("cuda", "NVIDIA H100 80GB HBM3", "sm_90a", 132, "2", times, **rest)


def test_verdicts():
    one, two, sixteen = (f"layer {batch}x1x32768 heads=128" for batch in (1, 2, 16))
    run = h100({one: 10.0, two: 99.0, sixteen: 79.0})
    assert [run.verdict(case) for case in run.cases()] == ["goal", "missed", "missed"]
    assert "missed must" in report.line(run, run.cases()[1])
    assert f"| {two} | 99.0 |  |  | the line from 1 to 16 requests | 6.78× |" in report.markdown(
        run
    )
    run.processor = "NVIDIA H200"
    assert [run.verdict(case) for case in run.cases()] == ["", "", "missed"]


@pytest.fixture
def manual(tmp_path):
    for folder in ("docs", "bench/results"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def test_the_manual_has_the_kept_figures(manual):
    pages.update([], manual / "docs")
    for page in (manual / "README.md", *manual.glob("docs/*.*")):
        assert page.read_text() == (ROOT / page.relative_to(manual)).read_text(), (
            "run: python -m bench --load bench/results/*.json --docs docs"
        )


def test_a_new_run_becomes_the_manual(manual):
    listed = cases.listed("cuda")
    times = {name: (case.target("peer_us") or 1) / 2 for name, case in listed.items()}
    lost, wrong, mended = "topk 64x1x8192", "layer 1x1x32768 heads=16", "layer 1x1x32768 heads=128"
    first = h100(times | {wrong: 0.1}, failed={wrong: "Wrong('row 0')", mended: "Wrong('row 1')"})
    paths = [manual / "first.json", manual / "second.json"]
    results.save([first], paths[0])
    results.save([h100({lost: 4 * times[lost], mended: times[mended]})], paths[1])
    assert main(["--load", *map(str, paths), "--docs", str(manual / "docs")]) == 0

    readme, page = ((manual / name).read_text() for name in ("README.md", "docs/performance.md"))
    assert "| Decode layer, 128 heads | best chain | 2.00× | 2.00× | 6 |" in readme
    assert "| Decode layer, 16 heads | best chain | 2.00× | 2.00× | 5 |" in readme
    assert "| DeepSeek-V4's attention, prefill | FlashMLA, SGLang | 2.00× |" in readme
    assert re.findall(r"\| (.*?) \|.*\| 0.50× \|", page) == [lost]
    assert f"`{wrong}` failed" in page and f"`{mended}` failed" not in page
    assert not re.search(r"\b(must|goal)\b", readme + page, re.IGNORECASE)
    assert "2.00×" in ElementTree.parse(manual / "docs/v4.svg").getroot().itertext()


def test_a_bad_case_is_named(capsys):
    pytest.importorskip("torch")
    for flag in (
        "nothing-like-it",
        "--case=topk 1x1x9 fast",
        "--case=sort 1x1x9",
        "--case=layer 1x1x64 heads=9999",
    ):
        assert main([flag, "--device=cpu"]) == 1
    errors = capsys.readouterr().err
    assert all(word in errors for word in ("nothing-like-it", "fast", "'sort'", "cases failed"))
