"""Serves one case in SGLang. Its workers import this file too, and so get the rig."""

import serving
from rigs import for_sglang, spy  # noqa: F401

for_sglang.install()


class Engine:
    def __init__(self, model, options):
        import sglang

        self._options = for_sglang.OPTIONS | {
            "model_path": model,
            "skip_tokenizer_init": True,
            "context_length": 1024,
            "chunked_prefill_size": serving.CHUNK,
            "max_running_requests": 4,
            "max_total_tokens": 4096,
            "mem_fraction_static": 0.8,
            "host": "127.0.0.1",
            "log_level": "info",
        }
        self._drafts = [0, 0]
        self._engine = sglang.Engine(**self._options | options)

    def generate(self, prompts, new_tokens=serving.NEW_TOKENS):
        greedy = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        done = self._engine.generate(input_ids=prompts, sampling_params=greedy, return_logprob=True)
        return [self._answer(p, d["meta_info"]) for p, d in zip(prompts, done, strict=True)]

    def _answer(self, prompt, about):
        self._drafts[0] += about.get("spec_num_correct_drafts", 0)
        self._drafts[1] += about.get("spec_num_proposed_drafts", 0)
        log_probabilities, tokens, _ = zip(*about["output_token_logprobs"], strict=True)
        return {
            "prompt": prompt,
            "tokens": tokens,
            "log_probabilities": log_probabilities,
            "cached": about["cached_tokens"],
        }

    def drafts(self):
        return list(self._drafts)

    def forget(self):
        self._engine.flush_cache()

    def stop(self):
        self._engine.shutdown()

    def refusal(self, options):
        from sglang.srt.server_args import ServerArgs

        try:
            ServerArgs(**self._options | options).resolve_once()
        except ValueError as error:
            return str(error)


if __name__ == "__main__":
    serving.run(Engine)
