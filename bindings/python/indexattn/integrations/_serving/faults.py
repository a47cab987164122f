"""Brings faults to an engine's log, with no wait on the GPU."""

import functools
import logging

import torch

import indexattn

STEPS_BETWEEN_READS = 8


class FaultLog:
    """One device's fault record, which every call and every graph of a plugin writes to."""

    def __init__(self, device: torch.device, logger: logging.Logger) -> None:
        self._logger = logger
        self._steps = 0
        self._copied = torch.cuda.Event() if device.type == "cuda" else None
        # Engines build layers in inference mode, and run some steps outside it.
        with torch.inference_mode(False):
            self.record = torch.zeros(2, dtype=torch.int64, device=device)
            self._host = torch.zeros(
                2, dtype=torch.int64, device="cpu", pin_memory=self._copied is not None
            )

    def step(self) -> None:
        """Now and then, logs what the last copy to the host held and starts another."""
        self._steps += 1
        if self._steps % STEPS_BETWEEN_READS:
            return
        if self._copied and (torch.cuda.is_current_stream_capturing() or not self._copied.query()):
            return
        try:
            indexattn.check_faults(self._host)
        except indexattn.FaultError as error:
            self._logger.error("indexattn met a fault in an earlier step: %s", error)
        self._host.copy_(self.record, non_blocking=True)
        self.record.zero_()
        if self._copied:
            self._copied.record()


@functools.cache
def fault_log(device: torch.device, logger: logging.Logger) -> FaultLog:
    return FaultLog(device, logger)
