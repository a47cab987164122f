"""The demo's flags and its report."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence

from .device import Device
from .latent_layer import LatentLayer
from .layer import Layer
from .models import DRAFT_TOKENS, MODELS, LatentShape, WindowShape
from .stages import Stages
from .window_layer import WindowLayer


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m indexattn",
        description="Runs a prefill chunk, a decode step and a verify step of each kind of "
        "attention layer in a model, on seeded data. It times each stage and checks it against "
        "NumPy.",
    )
    parser.add_argument("--model", choices=MODELS, default="v3.2", help="default: %(default)s")
    parser.add_argument("--heads", type=int, help="attention heads (default: the model's at TP8)")
    parser.add_argument("--context", type=int, default=32768, help="default: %(default)s tokens")
    parser.add_argument("--chunk", type=int, default=64, help="default: %(default)s tokens")
    parser.add_argument("--batch", type=int, default=4, help="default: %(default)s requests")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    flags = parser.parse_args(argv)
    if flags.heads is None:
        flags.heads = MODELS[flags.model][0].heads
    for name, least in (("heads", 1), ("batch", 1), ("chunk", 1), ("context", DRAFT_TOKENS + 2)):
        if getattr(flags, name) < least:
            parser.error(f"--{name} must be at least {least}, got {getattr(flags, name)}")
    return flags


def _print_table(stages: Stages) -> None:
    def line(label: str, times: list[str], check: str = "") -> None:
        print(f"{label:<24}" + "".join(f"{time:>14}" for time in times) + check)

    steps = list(stages.seconds["batch_metadata"])
    line("milliseconds", steps, f"{'error':>11}{'limit':>9}")
    for stage, seconds in stages.seconds.items():
        check = "{:>11.1e}{:>9g}".format(*stages.errors[stage]) if stage in stages.errors else ""
        line(stage, [f"{1e3 * seconds[s]:.3f}" if s in seconds else "" for s in steps], check)
    totals = [sum(seconds.get(step, 0) for seconds in stages.seconds.values()) for step in steps]
    line("layer", [f"{1e3 * total:.3f}" for total in totals])


def _run_layer(stages: Stages, shape: LatentShape | WindowShape, flags: argparse.Namespace) -> None:
    layer: Layer
    if isinstance(shape, LatentShape):
        layer = LatentLayer(stages, shape, flags.batch, flags.context)
        formats = [shape.row_format]
    else:
        layer = WindowLayer(stages, shape, flags.batch, flags.context)
        formats = [shape.window_format, *([shape.entry_format] if shape.entry_format else [])]
    facts = [f"{shape.heads} heads", " and ".join(dict.fromkeys(f.name for f in formats)) + " rows"]
    if shape.k:
        facts += [f"{shape.index_heads} {shape.index_format.name} index heads", f"k = {shape.k}"]
    print(f"\n{shape.name}: {', '.join(facts)}, {flags.batch} x {flags.context} tokens", flush=True)

    prompt = flags.context - 1 - DRAFT_TOKENS
    chunk = min(flags.chunk, prompt)
    layer.fill_history(prompt - chunk)
    stages.step = f"prefill {chunk}"
    layer.prefill(chunk)
    stages.step = None
    layer.reject_drafts()
    stages.step = "decode"
    layer.decode()
    stages.step = f"verify {DRAFT_TOKENS}"
    layer.verify()


def _run(flags: argparse.Namespace) -> int:
    device = Device(flags.device)
    info, unit = device.info, "threads" if device.stream is None else "multiprocessors"
    print(f"{info.device}: {info.name}, tier {info.tier}, {info.processors} {unit}")
    failed: dict[str, None] = {}
    for shape in MODELS[flags.model]:
        stages = Stages(device)
        _run_layer(stages, dataclasses.replace(shape, heads=flags.heads), flags)
        _print_table(stages)
        failed |= dict.fromkeys(stages.failed())
    print("\nTimes are of single Python calls. Errors are relative to float64, on sampled rows.")
    print(f"FAILED: {', '.join(failed)}" if failed else "OK: every stage is within its limit.")
    return 1 if failed else 0


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parse(argv)
    try:
        return _run(flags)
    except (MemoryError, RuntimeError, ValueError) as error:
        print(f"indexattn: {error}", file=sys.stderr)
        return 1
