"""Programs that build the library themselves, or link it statically."""

import re
import shutil

import pytest

pytestmark = pytest.mark.packages

EXPECTED = "the output is 2, as expected"
# The kernels are tested elsewhere, and optimising them again would take minutes.
QUICK = "-Dcuda=disabled -Doptimization=0"
ALONE = {"LD_LIBRARY_PATH": "", "PKG_CONFIG_PATH": ""}


@pytest.fixture(autouse=True)
def examples(root, tmp_path):
    shutil.copytree(root / "examples/c", tmp_path, dirs_exist_ok=True)


def require_static_layer(shell, program):
    assert "libindexattn" not in shell(f"readelf --dynamic {program}")
    assert EXPECTED in shell(program, **ALONE)


def test_a_meson_subproject_is_optimised_and_has_no_tests(shell, root, tmp_path):
    parts = " ".join(f"{root}/{part}" for part in ("meson.*", "capi", "impl", "tests"))
    shell(f"mkdir -p subprojects/indexattn && cp -r {parts} subprojects/indexattn")
    with (tmp_path / "meson.build").open("a") as project:
        project.write("archive = dependency('indexattn', static: true)\n")
        project.write("executable('static_layer', 'layer.c', dependencies: archive)\n")
    shell("meson setup build -Dindexattn:cuda=disabled -Dindexattn:default_library=both", **ALONE)
    commands = (tmp_path / "build/compile_commands.json").read_text()
    assert "tests/" not in commands
    assert set(re.findall(r" (-O\d) .*indexattn/impl/", commands)) == {"-O3"}
    shell("meson configure build -Dindexattn:optimization=0 && meson compile -C build", **ALONE)
    assert EXPECTED in shell("build/layer", **ALONE)
    require_static_layer(shell, "build/static_layer")


def test_the_static_library_links_and_shows_only_its_api(shell, root, tmp_path):
    prefix = tmp_path / "prefix"
    shell(
        f"meson setup library {root} --prefix {prefix} --libdir lib -Dtests=disabled {QUICK} "
        "-Ddefault_library=static && meson install -C library"
    )
    assert [path.name for path in prefix.rglob("libindexattn*")] == ["libindexattn.a"]
    symbols = shell(f"nm -j --extern-only --defined-only {prefix}/lib/libindexattn.a").split()
    assert "ixa_topk" in symbols and all(name.startswith("ixa_") for name in symbols)

    flags = "$(pkg-config --cflags --libs indexattn)"
    shell(f"cc layer.c {flags} -o layer", PKG_CONFIG_PATH=prefix / "lib/pkgconfig")
    require_static_layer(shell, "./layer")
    shell(f"cmake -S . -B build -DCMAKE_PREFIX_PATH={prefix} && cmake --build build -t layer")
    require_static_layer(shell, "build/layer")


@pytest.mark.skipif(not shutil.which("cargo"), reason="there is no cargo")
def test_a_crate_with_vendored_needs_no_installation(shell, root):
    crate = root / "bindings/rust/indexattn"
    shell("cargo init --quiet --vcs none --name user")
    shell(f"cargo add --quiet --offline --path {crate} --features vendored")
    shell(f"cp {crate}/examples/layer.rs src/main.rs")
    shell("cargo build --offline", INDEXATTN_MESON_OPTIONS=QUICK, **ALONE)
    require_static_layer(shell, "target/debug/user")
