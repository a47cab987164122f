"""The engines' plugins where no engine is installed. tests/engines runs them in the engines."""

import os
import subprocess
import sys

import pytest

from indexattn.integrations import sglang, vllm


def test_a_plugin_that_is_off_imports_no_framework():
    program = """
import sys
from indexattn.integrations import sglang, vllm
sglang.register(), vllm.register()
print(sorted({"torch", "triton", "vllm", "sglang"} & set(sys.modules)))
"""
    environment = os.environ | {"IXA_PLUGIN": "0"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == "[]"


# SGLang only logs an Exception from a plugin.
@pytest.mark.parametrize(("plugin", "stop"), [(vllm, ValueError), (sglang, SystemExit)])
def test_start_up_stops(plugin, stop, monkeypatch, tmp_path):
    engine = plugin.__name__.rpartition(".")[2]
    release = f"{plugin.SERIES}0.1"  # It begins as the series does.
    about = tmp_path / f"{engine}-{release}.dist-info"
    about.mkdir()
    (about / "METADATA").write_text(f"Name: {engine}\nVersion: {release}\n")
    monkeypatch.syspath_prepend(tmp_path)

    monkeypatch.setenv("IXA_PLUGIN", "1")
    with pytest.raises(stop, match=f"does not serve {engine} {release}"):
        plugin.register()
    monkeypatch.setenv("IXA_PLUGIN", "yes")
    with pytest.raises(stop, match="IXA_PLUGIN must be 0 or 1, got 'yes'"):
        plugin.register()
