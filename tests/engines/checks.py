"""What is asked of every run."""

import torch
from models import K

DENSE = 4096  # A k past every length.


def compare(run, k=K):
    """The share of tokens that the reference ranks first, and their mean error in logarithms."""
    agreed, errors = [], []
    for answer in run.answers:
        tokens = torch.tensor(answer["tokens"])
        expected = run.reference.log_probabilities(answer["prompt"], answer["tokens"], k)
        agreed.append(expected.argmax(-1) == tokens)
        errors.append(
            expected.gather(1, tokens[:, None])[:, 0] - torch.tensor(answer["log_probabilities"])
        )
    return torch.cat(agreed).float().mean().item(), torch.cat(errors).abs().mean().item()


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
    print(f"{accepted} of {proposed} drafts were accepted")
    assert least * proposed < accepted < 0.9 * proposed
