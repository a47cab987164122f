/* A small engine: several requests over paged caches, chunked prefill mixed with decode, and drafts
 * that are rolled back when they are wrong.
 *
 *   cc engine.c $(pkg-config --cflags --libs indexattn) -o engine
 *   ./engine         # or ./engine cuda
 *
 * The model is one attention layer. A hash of each token and its position stands in for the
 * projections, and the largest of the output's first numbers is the next token. The engine must
 * generate the same tokens as it does one row at a time with no drafts. */
#include <indexattn/indexattn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { VOCABULARY = 64, HEADS = 16, VALUE_DIM = 512, ROPE_DIM = 64, KEY_DIM = 576 };
enum { INDEX_HEADS = 32, INDEX_DIM = 128, K = 32 };
enum { REQUESTS = 4, NEW_TOKENS = 24, MAX_TOKENS = 128, MAX_ROWS = 48, DRAFTS = 3 };
enum { PAGE_SIZE = 16, PAGES = 24, TABLE_WIDTH = MAX_TOKENS / PAGE_SIZE };
enum { WORKSPACE_BYTES = 16 << 20, MAX_TENSORS = 24 };

/* The columns of one fused projection. */
enum {
  QUERY_AT = 0,
  LATENT_AT = QUERY_AT + HEADS * KEY_DIM,
  ROPE_KEY_AT = LATENT_AT + VALUE_DIM,
  INDEX_KEY_AT = ROPE_KEY_AT + ROPE_DIM,
  INDEX_QUERY_AT = INDEX_KEY_AT + INDEX_DIM,
  HEAD_WEIGHTS_AT = INDEX_QUERY_AT + INDEX_HEADS * INDEX_DIM,
  PROJECTED = HEAD_WEIGHTS_AT + INDEX_HEADS
};

static const int kPromptLengths[REQUESTS] = {7, 100, 45, 70};

static void check(ixa_status status) {
  if (status == IXA_OK) return;
  fprintf(stderr, "%s\n", ixa_last_error());
  exit(1);
}

static uint32_t hash(uint32_t x) {
  x = (x ^ x >> 16) * 0x45d9f3bU;
  x = (x ^ x >> 16) * 0x45d9f3bU;
  return x ^ x >> 16;
}

static int smaller(int a, int b) { return a < b ? a : b; }

/* The model */

/* One step's rows, which follow each other request by request. */
typedef struct {
  int rows;
  int32_t seq_lens[REQUESTS], extend_lens[REQUESTS], req_to_token[REQUESTS][MAX_TOKENS];
  int32_t tokens[MAX_ROWS], positions[MAX_ROWS], slots[MAX_ROWS];
} Batch;

typedef struct {
  ixa_context* context;
  DLDevice device;
  ixa_launch launch;
  DLTensor tensors[MAX_TENSORS];
  int64_t shapes[MAX_TENSORS][3], strides[MAX_TENSORS][3];
  int tensor_count, owned_count;
  DLTensor *index_cache, *kv_cache, *seq_lens, *extend_lens, *req_to_token, *page_table;
  /* These come last, and have a row for each row of the step. */
  DLTensor *projected, *slots, *row_lens, *row_requests, *codes, *weights, *selected, *out;
  DLTensor *query, *latent, *rope_key, *index_key, *index_query, *head_weights;
} Model;

/* Describes up to three row-major dimensions. A size of 0 ends the shape. */
static DLTensor* describe(Model* m, DLDataType dtype, int64_t a, int64_t b, int64_t c) {
  int64_t* shape = m->shapes[m->tensor_count];
  int64_t* strides = m->strides[m->tensor_count];
  const int64_t inner = c > 0 ? c : 1;
  memcpy(shape, (int64_t[]){a, b, c}, sizeof *m->shapes);
  memcpy(strides, (int64_t[]){b > 0 ? b * inner : 1, inner, 1}, sizeof *m->strides);
  DLTensor* tensor = &m->tensors[m->tensor_count++];
  *tensor = ixa_tensor_strided(NULL, m->device, dtype, 1 + (b > 0) + (c > 0), shape, strides);
  return tensor;
}

static DLTensor* allocate(Model* m, DLDataType dtype, int64_t a, int64_t b, int64_t c) {
  DLTensor* tensor = describe(m, dtype, a, b, c);
  check(ixa_device_allocate(m->context, ixa_tensor_bytes(tensor), &tensor->data));
  m->owned_count = m->tensor_count;
  return tensor;
}

/* A view of the projection's columns from `first` on. */
static DLTensor* columns(Model* m, int first, int64_t b, int64_t c) {
  DLTensor* tensor = describe(m, IXA_BFLOAT16, MAX_ROWS, b, c);
  tensor->data = (uint16_t*)m->projected->data + first;
  tensor->strides[0] = PROJECTED;
  return tensor;
}

static void create_model(Model* m, DLDevice device) {
  const ixa_context_options options = {.struct_size = sizeof options,
                                       .device_type = device.device_type};
  *m = (Model){.device = device, .launch = {.struct_size = sizeof(ixa_launch)}};
  check(ixa_context_create(&options, &m->context));
  check(ixa_stream_create(m->context, &m->launch.stream));
  int64_t page_bytes = 0;
  int64_t row_bytes = 0;
  check(ixa_index_page_bytes(IXA_INDEX_FORMAT_FP8, INDEX_DIM, PAGE_SIZE, &page_bytes));
  check(ixa_kv_row_bytes(IXA_CACHE_FORMAT_FP8_BLOCKS, VALUE_DIM, ROPE_DIM, &row_bytes));
  m->launch.workspace = allocate(m, IXA_UINT8, WORKSPACE_BYTES, 0, 0);
  m->index_cache = allocate(m, IXA_UINT8, PAGES, page_bytes, 0);
  m->kv_cache = allocate(m, IXA_UINT8, PAGES, PAGE_SIZE, row_bytes);
  m->seq_lens = allocate(m, IXA_INT32, REQUESTS, 0, 0);
  m->extend_lens = allocate(m, IXA_INT32, REQUESTS, 0, 0);
  m->req_to_token = allocate(m, IXA_INT32, REQUESTS, MAX_TOKENS, 0);
  m->page_table = allocate(m, IXA_INT32, REQUESTS, TABLE_WIDTH, 0);
  m->projected = allocate(m, IXA_BFLOAT16, MAX_ROWS, PROJECTED, 0);
  m->slots = allocate(m, IXA_INT32, MAX_ROWS, 0, 0);
  m->row_lens = allocate(m, IXA_INT32, MAX_ROWS, 0, 0);
  m->row_requests = allocate(m, IXA_INT32, MAX_ROWS, 0, 0);
  m->codes = allocate(m, IXA_FP8, MAX_ROWS, INDEX_HEADS, INDEX_DIM);
  m->weights = allocate(m, IXA_FLOAT32, MAX_ROWS, INDEX_HEADS, 0);
  m->selected = allocate(m, IXA_INT32, MAX_ROWS, K, 0);
  m->out = allocate(m, IXA_BFLOAT16, MAX_ROWS, HEADS, VALUE_DIM);
  m->query = columns(m, QUERY_AT, HEADS, KEY_DIM);
  m->latent = columns(m, LATENT_AT, VALUE_DIM, 0);
  m->rope_key = columns(m, ROPE_KEY_AT, ROPE_DIM, 0);
  m->index_key = columns(m, INDEX_KEY_AT, INDEX_DIM, 0);
  m->index_query = columns(m, INDEX_QUERY_AT, INDEX_HEADS, INDEX_DIM);
  m->head_weights = columns(m, HEAD_WEIGHTS_AT, INDEX_HEADS, 0);
}

static void destroy_model(const Model* m) {
  for (int i = 0; i < m->owned_count; ++i) check(ixa_device_free(m->context, m->tensors[i].data));
  check(ixa_stream_destroy(m->context, m->launch.stream));
  ixa_context_destroy(m->context);
}

static void upload(const Model* m, const DLTensor* to, const void* from) {
  check(ixa_device_copy(m->context, to->data, from, ixa_tensor_bytes(to), m->launch.stream));
}

/* Stores come first, so that each row sees its own token and those before it in the step. */
static void enqueue_layer(const Model* m) {
  const ixa_batch_metadata_args metadata = {.struct_size = sizeof metadata,
                                            .seq_lens = m->seq_lens,
                                            .extend_lens = m->extend_lens,
                                            .req_to_token = m->req_to_token,
                                            .page_size = PAGE_SIZE,
                                            .row_lens = m->row_lens,
                                            .row_requests = m->row_requests,
                                            .page_table = m->page_table};
  check(ixa_batch_metadata(m->context, &metadata, &m->launch));

  const ixa_index_key_args key = {
      .struct_size = sizeof key, .key = m->index_key, .slots = m->slots, .cache = m->index_cache};
  check(ixa_index_key(m->context, &key, &m->launch));

  const ixa_kv_store_args store = {.struct_size = sizeof store,
                                   .latent = m->latent,
                                   .rope_key = m->rope_key,
                                   .slots = m->slots,
                                   .cache = m->kv_cache};
  check(ixa_kv_store(m->context, &store, &m->launch));

  const ixa_index_query_args query = {.struct_size = sizeof query,
                                      .query = m->index_query,
                                      .head_weights = m->head_weights,
                                      .weight_scale = 1.0 / 64,
                                      .codes = m->codes,
                                      .weights = m->weights};
  check(ixa_index_query(m->context, &query, &m->launch));

  const ixa_index_select_args select = {.struct_size = sizeof select,
                                        .query = m->codes,
                                        .weights = m->weights,
                                        .row_lens = m->row_lens,
                                        .cache = m->index_cache,
                                        .page_table = m->page_table,
                                        .row_requests = m->row_requests,
                                        .k = K,
                                        .slots = m->selected};
  check(ixa_index_select(m->context, &select, &m->launch));

  /* batch_invariant gives a row the same bytes in any batch, so drafts cannot change the text. */
  const ixa_sparse_attention_args attention = {.struct_size = sizeof attention,
                                               .query = m->query,
                                               .cache = m->kv_cache,
                                               .slots = m->selected,
                                               .scale = 0.125,
                                               .value_dim = VALUE_DIM,
                                               .batch_invariant = 1,
                                               .out = m->out};
  check(ixa_sparse_attention(m->context, &attention, &m->launch));
}

static float from_bfloat16(uint16_t bits) {
  const uint32_t wide = (uint32_t)bits << 16;
  float number = 0;
  memcpy(&number, &wide, sizeof number);
  return number;
}

/* Gives the token that follows each row. */
static void predict(Model* m, const Batch* batch, int32_t* next) {
  static uint16_t projected[MAX_ROWS][PROJECTED];
  static uint16_t out[MAX_ROWS][HEADS * VALUE_DIM];
  for (int row = 0; row < batch->rows; ++row) {
    const uint32_t seed = hash(batch->positions[row] * VOCABULARY + batch->tokens[row]);
    /* A bfloat16 of either sign, between 0.25 and 1. */
    for (int i = 0; i < PROJECTED; ++i) projected[row][i] = 0x3e80 + (hash(seed + i) & 0x80ff);
  }
  for (DLTensor* t = m->projected; t < m->tensors + m->tensor_count; ++t) t->shape[0] = batch->rows;
  upload(m, m->seq_lens, batch->seq_lens);
  upload(m, m->extend_lens, batch->extend_lens);
  upload(m, m->req_to_token, batch->req_to_token);
  upload(m, m->slots, batch->slots);
  upload(m, m->projected, projected);
  enqueue_layer(m);
  check(ixa_device_copy(m->context, out, m->out->data, ixa_tensor_bytes(m->out), m->launch.stream));
  check(ixa_faults_check(m->context, m->launch.stream)); /* This waits, too. */
  for (int row = 0; row < batch->rows; ++row) {
    next[row] = 0;
    for (int i = 1; i < VOCABULARY; ++i) {
      if (from_bfloat16(out[row][i]) > from_bfloat16(out[row][next[row]])) next[row] = i;
    }
  }
}

/* The scheduler */

typedef struct {
  int32_t tokens[MAX_TOKENS]; /* The prompt, what was generated, then this step's drafts. */
  int known, cached, total;   /* The tokens that are certain, in the caches, and wanted. */
  int rows, drafts;           /* This step's rows, and how many of them are drafts. */
  int pages[TABLE_WIDTH], page_count;
} Request;

typedef struct {
  Request requests[REQUESTS];
  int free_pages[PAGES], free_count;
  int steps, mixed_steps, accepted, rejected;
} Engine;

/* Takes or returns pages until the request has just enough for `tokens`. */
static void resize(Engine* e, Request* r, int tokens) {
  const int pages = (tokens + PAGE_SIZE - 1) / PAGE_SIZE;
  while (r->page_count < pages) r->pages[r->page_count++] = e->free_pages[--e->free_count];
  while (r->page_count > pages) e->free_pages[e->free_count++] = r->pages[--r->page_count];
}

/* Decoding requests get their rows first, and chunks of prompts fill what is left. The drafter is
 * right about `answers`, except at every fifth position. */
static void schedule(Engine* e, int budget, const Engine* answers) {
  int rows_by_phase[2] = {0, 0};
  for (int decoding = 1; decoding >= 0; --decoding) {
    for (int b = 0; b < REQUESTS; ++b) {
      Request* r = &e->requests[b];
      if ((r->known > kPromptLengths[b]) != decoding) continue;
      const int left = r->total - r->known;
      const int certain = left > 0 ? smaller(r->known - r->cached, budget) : 0;
      const int wanted = decoding && answers != NULL && certain > 0 ? smaller(DRAFTS, left - 1) : 0;
      r->drafts = smaller(wanted, budget - certain);
      for (int i = r->known; i < r->known + r->drafts; ++i) {
        r->tokens[i] = (answers->requests[b].tokens[i] + (i % 5 == 0)) % VOCABULARY;
      }
      r->rows = certain + r->drafts;
      budget -= r->rows;
      rows_by_phase[decoding] += r->rows;
    }
  }
  e->mixed_steps += rows_by_phase[0] > 0 && rows_by_phase[1] > 0;
}

static void make_batch(Engine* e, Batch* batch) {
  batch->rows = 0;
  memset(batch->req_to_token, -1, sizeof batch->req_to_token);
  for (int b = 0; b < REQUESTS; ++b) {
    Request* r = &e->requests[b];
    batch->seq_lens[b] = r->cached + r->rows;
    batch->extend_lens[b] = r->rows;
    resize(e, r, batch->seq_lens[b]);
    for (int i = 0; i < batch->seq_lens[b]; ++i) {
      batch->req_to_token[b][i] = r->pages[i / PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE;
      if (i < r->cached) continue;
      batch->tokens[batch->rows] = r->tokens[i];
      batch->positions[batch->rows] = i;
      batch->slots[batch->rows++] = batch->req_to_token[b][i];
    }
  }
}

/* Keeps the drafts that the model agrees with, and its own token after them. Rollback only lowers
 * `cached`: what a wrong draft stored lies past every length until it is overwritten. */
static void accept(Engine* e, Request* r, const int32_t* next) {
  const int certain = r->rows - r->drafts;
  r->cached += certain;
  if (certain > 0 && r->cached == r->known) {
    int right = 0;
    while (right < r->drafts && r->tokens[r->known + right] == next[certain - 1 + right]) ++right;
    r->cached += right;
    r->tokens[r->cached] = next[certain - 1 + right];
    r->known = r->cached + 1;
    e->accepted += right;
    e->rejected += r->drafts - right;
  }
  if (r->known == r->total) r->cached = 0;
  resize(e, r, r->cached);
}

static void generate(Model* model, Engine* e, int budget, const Engine* answers) {
  *e = (Engine){.free_count = PAGES};
  for (int page = 0; page < PAGES; ++page) e->free_pages[page] = page;
  for (int b = 0; b < REQUESTS; ++b) {
    Request* r = &e->requests[b];
    r->known = kPromptLengths[b];
    r->total = r->known + NEW_TOKENS;
    for (int i = 0; i < r->known; ++i) r->tokens[i] = (int32_t)(hash(b << 16 | i) % VOCABULARY);
  }
  for (;; ++e->steps) {
    Batch batch;
    int32_t next[MAX_ROWS];
    schedule(e, budget, answers);
    make_batch(e, &batch);
    if (batch.rows == 0) return;
    predict(model, &batch, next);
    for (int b = 0, row = 0; b < REQUESTS; row += e->requests[b++].rows) {
      accept(e, &e->requests[b], next + row);
    }
  }
}

int main(int argc, char** argv) {
  Model model;
  Engine plain;
  Engine batched;
  create_model(&model, argc > 1 && strcmp(argv[1], "cuda") == 0 ? ixa_cuda(0) : ixa_cpu());
  generate(&model, &plain, 1, NULL);
  generate(&model, &batched, MAX_ROWS, &plain);
  destroy_model(&model);

  for (int b = 0; b < REQUESTS; ++b) {
    const Request* r = &batched.requests[b];
    printf("request %d:", b);
    for (int i = kPromptLengths[b]; i < r->total; ++i) printf(" %d", r->tokens[i]);
    printf("\n");
    if (memcmp(r->tokens, plain.requests[b].tokens, sizeof r->tokens) != 0) {
      fprintf(stderr, "one row at a time gives other tokens\n");
      return 1;
    }
  }
  printf("%d steps (%d mixed) gave the tokens of %d; %d drafts accepted, %d rolled back\n",
         batched.steps, batched.mixed_steps, plain.steps, batched.accepted, batched.rejected);
  return 0;
}
