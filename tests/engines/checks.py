"""What is asked of runs on either device."""

import torch
from reference import Reference

SELECTION = {"batch_metadata", "index_select", "sparse_attention"}
STORES = {"index_key", "index_query", "kv_store"}
PREFILL_PATHS = {
    "extend_attention selected",
    "extend_attention key_cache",
    "sparse_attention over loaded rows",
}


def compare(run, **kind):
    """By token: whether a reference ranks it first, its error, and whether it is a close call."""
    reference, columns = Reference(run.family, run.engine, **kind), []
    for answer in run.answers:
        tokens, given = torch.tensor(answer["tokens"]), torch.tensor(answer["log_probabilities"])
        table = reference.log_probabilities(answer["prompt"], answer["tokens"])
        errors = given - table.gather(1, tokens[:, None])[:, 0]
        columns.append((table.argmax(-1) == tokens, errors, reference.close_calls(len(tokens))))
    agreed, errors, close_calls = map(torch.cat, zip(*columns, strict=True))
    print(
        f"{run.name} against {kind or 'the reference'}: {agreed.sum()} of {len(agreed)} agree, mean"
        f" error {errors.abs().mean():.1e}, median {errors.abs().median():.1e}"
    )
    return agreed, errors, close_calls


def check_serving(run, operators, ranks=1):
    assert len(run.calls) == ranks
    for calls in run.calls:
        assert calls >= operators
    assert "has taken over" in run.log
    assert run.answers[-1]["cached"] >= 256
    before, after = run.log.split("SPOILING")
    assert "met a fault" not in before
    assert "indexattn met a fault" in after


def check_drafts(run, least=0.25):
    """Were only the first of each three drafts sound, about a fifth would be accepted."""
    accepted, proposed = run.drafts
    print(f"{run.name}: {accepted} of {proposed} drafts were accepted")
    assert least * proposed < accepted < 0.9 * proposed
