"""Starts the engines, each in its own processes, offline and on loopback."""

import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import rigs  # noqa: F401, isort: skip (transformers imports torchvision)
import models
import pytest
import tomllib

import indexattn

HERE = Path(__file__).parent
SECONDS_FOR_A_RUN = 900

# Without these, each engine opens a socket to a public address to learn its own.
OFFLINE = {
    "HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}


def _declare(folder, name, groups):
    """Makes entry points visible as an installed wheel's are."""
    about = folder / f"{name}-0.dist-info"
    about.mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    lines = [
        line
        for group, points in groups.items()
        for line in (f"[{group}]", *(f"{key} = {value}" for key, value in points.items()))
    ]
    (about / "entry_points.txt").write_text("\n".join(lines))


@pytest.fixture(scope="session")
def entry_points(tmp_path_factory):
    folder = tmp_path_factory.mktemp("entry_points")
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    _declare(folder, "indexattn", project["entry-points"])
    rig = {
        "sglang.srt.platforms": {"rig": "rigs.for_sglang:platform"},
        "sglang.srt.plugins": {"rig": "rigs.for_sglang:hooks"},
    }
    _declare(folder, "rigs", rig)
    return folder


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        models.save_checkpoint(family, folder)
        return folder

    return save


@pytest.fixture(scope="session")
def serve(tmp_path_factory, entry_points, checkpoint):
    """Runs serving.run for one case. IXA_TEST_ENGINES holds each engine's packages."""
    runs = tmp_path_factory.mktemp("runs")

    def run(engine, device, family, options, variables=(), refused=(), alone=False):
        folder = Path(tempfile.mkdtemp(prefix=f"{engine}-{family}-", dir=runs))
        case = {
            "family": family,
            "model": str(checkpoint(family)),
            "options": options,
            "alone": alone,
        }
        (folder / "case.json").write_text(json.dumps(case | {"refused": dict(refused)}))
        packages = Path(os.environ["IXA_TEST_ENGINES"]) / engine
        paths = [entry_points, packages, Path(indexattn.__file__).parents[1]]
        environment = os.environ | OFFLINE | dict(variables)
        environment |= {"IXA_PLUGIN": "1", "IXA_TEST_DEVICE": device, "IXA_TEST_RUN": str(folder)}
        environment |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
        command = [sys.executable, HERE / f"serve_{engine}.py"]
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )
            try:
                status = process.wait(SECONDS_FOR_A_RUN)
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
        text = (folder / "log").read_text()
        if status:
            pytest.fail(f"{engine} exited with {status}:\n{text[-6000:]}", pytrace=False)
        return SimpleNamespace(
            **json.loads((folder / "results.json").read_text()),
            log=text,
            calls=[set(path.read_text().splitlines()) for path in folder.glob("calls-*")],
            name=f"{engine}, {family}",
            engine=engine,
            family=family,
        )

    return run


@pytest.fixture(scope="session")
def serve_together(serve, checkpoint):
    def run(cases, **more):
        for _, _, family, *_ in cases:
            checkpoint(family)  # Threads would share torch's seed.
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda case: serve(*case, **more), cases))

    return run
