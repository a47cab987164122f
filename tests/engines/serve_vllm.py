"""Serves one case in vLLM. Its workers import this file too, and so get the rig."""

import serving
from rigs import for_vllm, spy  # noqa: F401

for_vllm.install(serving.CASE["family"])


class Engine:
    def __init__(self, model, options):
        from vllm import LLM

        self._options = {
            "model": model,
            "skip_tokenizer_init": True,
            "max_model_len": 1024,
            "max_num_batched_tokens": serving.CHUNK,
            "max_num_seqs": 4,
            "kv_cache_memory_bytes": 48 << 20,
            "gpu_memory_utilization": 0.05,
            "disable_log_stats": False,
        }
        self._llm = LLM(**self._options | for_vllm.OPTIONS | options)

    def generate(self, prompts, new_tokens=serving.NEW_TOKENS):
        from vllm import SamplingParams

        greedy = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0, detokenize=False
        )
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        return [self._answer(done) for done in self._llm.generate(requests, greedy, use_tqdm=False)]

    @staticmethod
    def _answer(request):
        tokens, tables = list(request.outputs[0].token_ids), request.outputs[0].logprobs
        return {
            "prompt": request.prompt_token_ids,
            "tokens": tokens,
            "log_probabilities": [
                table[t].logprob for t, table in zip(tokens, tables, strict=True)
            ],
            "cached": request.num_cached_tokens,
        }

    def drafts(self):
        counters = {m.name: getattr(m, "value", 0) for m in self._llm.get_metrics()}
        return [counters.get(f"vllm:spec_decode_num_{n}_tokens", 0) for n in ("accepted", "draft")]

    def forget(self):
        self._llm.reset_prefix_cache()

    def stop(self):
        self._llm.llm_engine.engine_core.shutdown()

    def refusal(self, options):
        from vllm import EngineArgs

        try:
            EngineArgs(**self._options | options).create_engine_config()
        except ValueError as error:
            return str(error)


if __name__ == "__main__":
    serving.run(Engine)
