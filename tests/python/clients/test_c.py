"""The C examples, built outside the checkout against the installed library."""

import re
import shutil

import pytest

import indexattn

STRICT = "-std=c99 -pedantic -Wall -Wextra -Wcast-qual -Wno-missing-field-initializers -Werror"
EXPECTED = "4096 tokens: the output is 2, as expected"


@pytest.fixture(autouse=True)
def examples(root, tmp_path):
    shutil.copytree(root / "examples/c", tmp_path, dirs_exist_ok=True)


def test_the_library_is_versioned(prefix, shell, installed):
    version = indexattn.__version__
    names = sorted(path.name for path in prefix.rglob("libindexattn*"))
    assert names == [f"libindexattn.so{suffix}" for suffix in ("", ".0", f".{version}")]
    assert shell("pkg-config --modversion indexattn", **installed) == f"{version}\n"


def test_the_layer_builds_with_pkg_config(shell, installed, device):
    shell(f"cc {STRICT} layer.c $(pkg-config --cflags --libs indexattn) -o layer", **installed)
    assert EXPECTED in shell(f"./layer {device}", **installed)


def test_the_layer_builds_with_cmake(shell, prefix):
    shell(f"cmake -S . -B build -DCMAKE_PREFIX_PATH={prefix} && cmake --build build")
    assert EXPECTED in shell("build/layer")


def test_a_cmake_bundle_holds_the_librarys_soname(shell, prefix, tmp_path):
    with (tmp_path / "CMakeLists.txt").open("a") as project:
        project.write("""
set_target_properties(layer PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
install(TARGETS layer)
install(IMPORTED_RUNTIME_ARTIFACTS indexattn::indexattn LIBRARY DESTINATION lib)
""")
    shell(f"cmake -S . -B build -DCMAKE_PREFIX_PATH={prefix} && cmake --build build -t layer")
    shell("cmake --install build --prefix bundle")
    assert "bundle/bin/../lib/libindexattn.so.0" in shell(
        "ldd bundle/bin/layer", LD_LIBRARY_PATH=""
    )
    assert EXPECTED in shell("bundle/bin/layer", LD_LIBRARY_PATH="")


def test_the_engine_mixes_phases_and_rolls_back(shell, installed, device):
    shell(f"cc {STRICT} engine.c $(pkg-config --cflags --libs indexattn) -o engine", **installed)
    *requests, summary = shell(f"./engine {device}", **installed).splitlines()
    steps, mixed, plain_steps, accepted, rejected = map(int, re.findall(r"\d+", summary))
    assert steps < plain_steps / 10 and min(mixed, accepted, rejected) > 0
    assert len({token for line in requests for token in line.split()[2:]}) > 30


def test_the_layer_builds_against_the_python_package(shell):
    library = indexattn.library_path()
    shell(f"cc layer.c -I{indexattn.get_include()} {library} -o layer")
    assert EXPECTED in shell(f"LD_LIBRARY_PATH=$(dirname {library}) ./layer")


def test_the_bytes_of_a_tensor_count_its_lanes(shell, tmp_path):
    (tmp_path / "lanes.c").write_text("""
#include <indexattn/tensor.h>
int main(void) {
  const DLDataType float4 = {kDLFloat, 32, 4};
  const DLTensor tensor = ixa_tensor(NULL, ixa_cpu(), float4, 1, (int64_t[]){3});
  return ixa_tensor_bytes(&tensor) != 48;
}
""")
    shell(f"cc {STRICT} lanes.c -I{indexattn.get_include()} -o lanes && ./lanes")


def test_a_host_survives_unloading_the_library_after_a_threaded_call(shell, tmp_path):
    (tmp_path / "unload.c").write_text("""
#include <dlfcn.h>
#include <indexattn/indexattn.h>
#include <unistd.h>
#define FIND(name) ((__typeof__(&name))dlsym(library, #name))
enum { kTokens = 4096, kWidth = 512 };
static float latents[kTokens][kWidth], rows[kTokens][kWidth];
static int32_t places[kTokens];
int main(int count, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  for (int t = 0; t < kTokens; ++t) latents[t][0] = places[t] = t;
  int64_t shape[] = {kTokens, kWidth};
  DLTensor latent = ixa_tensor(latents, ixa_cpu(), IXA_FLOAT32, 2, shape);
  DLTensor cache = ixa_tensor(rows, ixa_cpu(), IXA_FLOAT32, 2, shape);
  DLTensor slots = ixa_tensor(places, ixa_cpu(), IXA_INT32, 1, shape);
  ixa_kv_store_args args = {sizeof args, .latent = &latent, .slots = &slots, .cache = &cache};
  ixa_context* context;
  if (FIND(ixa_context_create)(NULL, &context) || FIND(ixa_kv_store)(context, &args, NULL)) {
    return 1;
  }
  FIND(ixa_context_destroy)(context);
  dlclose(library);
  usleep(100000); /* OpenMP's idle workers are spinning. */
  return rows[7][0] != 7;
}
""")
    shell(f"cc unload.c -I{indexattn.get_include()} -ldl -o unload")
    shell(f"./unload {indexattn.library_path()}", OMP_NUM_THREADS=2, OMP_WAIT_POLICY="active")


def test_openmp_starts_no_thread_beside_a_hosts_pool(shell, installed, tmp_path):
    (tmp_path / "pool.c").write_text("""
#include <indexattn/indexattn.h>
#include <stdlib.h>
static void run_here(void* calls, int32_t threads, ixa_task task, void* work) {
  *(int*)calls += threads;
  task(work);
}
int main(int argc, char** argv) {
  static float zeros[8][1 << 14];
  int32_t best[8], calls = 0;
  DLTensor scores = ixa_tensor(zeros, ixa_cpu(), IXA_FLOAT32, 2, (int64_t[]){8, 1 << 14});
  DLTensor indices = ixa_tensor(best, ixa_cpu(), IXA_INT32, 2, (int64_t[]){8, 1});
  ixa_topk_args args = {sizeof args, .scores = &scores, .k = 1, .indices = &indices};
  ixa_context_options options = {sizeof options, .num_threads = 3};
  if (argc > 1) options.run_on_pool = run_here, options.pool = &calls;
  ixa_context* context = NULL;
  if (ixa_context_create(&options, &context) || ixa_topk(context, &args, NULL)) return 1;
  return system("ls /proc/$PPID/task") || calls != (argc > 1 ? 3 : 0);
}
""")
    shell("cc pool.c $(pkg-config --cflags --libs indexattn)", **installed)
    threads = [len(shell(f"./a.out {form}", **installed).split()) for form in ("", "hosted")]
    assert threads == [3, 1]


@pytest.mark.usefixtures("gpu")
def test_the_layer_replays_in_a_graph(shell, installed):
    shell("nvcc layer_graph.c $(pkg-config --cflags --libs indexattn) -o graph", **installed)
    assert shell("./graph", **installed).count("as expected") == 4
