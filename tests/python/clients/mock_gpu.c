/* Stands in for the driver and for a CUDA topk, whose stream runs when the test calls finish(). */
#include <indexattn/indexattn.h>
#include <semaphore.h>
#include <stddef.h>

static sem_t finished;
static int context_depth;
int capturing;
int live_events;
void* recorded_stream;

__attribute__((constructor)) static void start(void) { sem_init(&finished, 0, 0); }
void finish(void) { sem_post(&finished); }
int contexts_left_pushed(void) { return context_depth; }

ixa_status ixa_context_create(const ixa_context_options* options, ixa_context** context) {
  *context = NULL;
  return IXA_OK;
}

ixa_status ixa_topk_workspace(const ixa_context* context, const ixa_topk_args* args,
                              int64_t* minimum, int64_t* preferred) {
  *minimum = *preferred = 0;
  return IXA_OK;
}

ixa_status ixa_topk(const ixa_context* context, const ixa_topk_args* args,
                    const ixa_launch* launch) {
  return IXA_OK;
}

int cuDeviceGet(void) { return 0; }
int cuDevicePrimaryCtxRetain(void) { return 0; }
int cuStreamGetCtx(void) { return 0; }
int cuCtxSetCurrent(void) { return 0; }
int cuThreadExchangeStreamCaptureMode(void) { return 0; }

int cuCtxPushCurrent_v2(void) {
  ++context_depth;
  return 0;
}

int cuCtxPopCurrent_v2(void) {
  --context_depth;
  return 0;
}

int cuStreamIsCapturing(void* stream, int* status) {
  *status = capturing;
  return 0;
}

int cuEventCreate(void) {
  ++live_events;
  return 0;
}

int cuEventRecord(void* event, void* stream) {
  recorded_stream = stream;
  return 0;
}

int cuEventSynchronize(void) { return sem_wait(&finished); }

int cuEventDestroy_v2(void) {
  --live_events;
  return 0;
}
