"""What each engine's script does: the same requests, with the results left in the run's folder."""

import json
import os
import random
from pathlib import Path

FOLDER = Path(os.environ["IXA_TEST_RUN"])
CASE = json.loads((FOLDER / "case.json").read_text())
CHUNK = 192
NEW_TOKENS = 12


def prompts():
    """Most pass k and a chunk, and the last begins as the first does."""
    rng = random.Random(0)
    fresh = [rng.choices(range(2, 512), k=length) for length in (420, 30, 260, 1, 129)]
    return [*fresh, fresh[0][:400] + 2 * fresh[1]]


def run(start):
    """start(model, options) gives an engine with generate, drafts, refusal and stop."""
    from rigs import spy

    engine = start(CASE["model"], CASE["options"])
    *together, later = prompts()
    results = {"answers": engine.generate(together) + engine.generate([later])}
    results["drafts"] = engine.drafts()
    if CASE["alone"]:
        engine.forget()
        results["alone"] = [engine.generate([prompt])[0] for prompt in together]
    print("SPOILING", flush=True)
    spy.SPOIL.touch()
    engine.generate([together[1]], new_tokens=2)
    spy.SPOIL.unlink()
    results["after_fault"] = engine.generate([together[1]], new_tokens=40)[0]
    engine.stop()
    results["refusals"] = {name: engine.refusal(asked) for name, asked in CASE["refused"].items()}
    (FOLDER / "results.json").write_text(json.dumps(results))
