/** indexattn: the operators of DeepSeek Sparse Attention, on CPU and CUDA. */
#ifndef INDEXATTN_INDEXATTN_H_
#define INDEXATTN_INDEXATTN_H_

#include <indexattn/attention.h>
#include <indexattn/core.h>
#include <indexattn/indexer.h>
#include <indexattn/metadata.h>
#include <indexattn/rows.h>
#include <indexattn/tensor.h>
#include <indexattn/topk.h>

#endif
