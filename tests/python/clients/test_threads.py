"""Creating a context can take many seconds, where the driver compiles the kernels."""

import sys

# A context that is ready only once another thread has seen it begin.
SLOW_CONTEXT = """
#include <semaphore.h>
static sem_t begun, released;
__attribute__((constructor)) static void start(void) {
  sem_init(&begun, 0, 0);
  sem_init(&released, 0, 0);
}
int wait_until_begun(void) { return sem_wait(&begun); }
int release(void) { return sem_post(&released); }
int ixa_context_create(const void* options, void** context) {
  *context = 0;
  sem_post(&begun);
  return sem_wait(&released);
}
"""

PROGRAM = """
import contextlib, ctypes, threading
import indexattn

slow = ctypes.CDLL("./slow.so")
other = threading.Thread(target=lambda: (slow.wait_until_begun(), slow.release()))
other.start()
with contextlib.suppress(ValueError):  # The context is null, and cannot be described.
    indexattn.info("cuda")
other.join()
"""


def test_other_threads_run_while_a_context_is_created(shell, tmp_path):
    (tmp_path / "slow.c").write_text(SLOW_CONTEXT)
    (tmp_path / "program.py").write_text(PROGRAM)
    shell("cc -shared -fPIC slow.c -o slow.so")
    shell(f"LD_PRELOAD=./slow.so timeout 120 {sys.executable} program.py")
