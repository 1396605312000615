"""When the last call passed each of its four points."""

from collections.abc import Sequence

from tremula.plan import Keep, Plan

Latency = tuple[float, float, float]
EVENTS = ("input", "input_complete", "output", "output_complete")


def counters(
    times: Sequence[float], plan: Plan, inputs: int, synthetic: bool
) -> dict[str, list[list[float]]]:
    """By event and tensor, a time for each micro-batch. They travel together, so share it."""
    replicas = plan.replicas if times and not synthetic else 0
    sent = [plan.micro_batches * replicas] * inputs
    received = [
        replicas * (plan.micro_batches // output.period if output.keep is Keep.ALL else 1)
        for output in plan.outputs
    ]
    return {
        event: [[time] * count for count in counts] or [[]]
        for event, time, counts in zip(
            EVENTS, times or [0.0] * 4, (sent, sent, received, received), strict=True
        )
    }


class Latencies:
    """The executor's timings. Each is the least, the most and the mean, in seconds."""

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        raise NotImplementedError

    def _latency(self, start: str, end: str) -> Latency:
        times = self.getPerfCounters()
        if not times[start][0] or not times[end][0]:
            return 0.0, 0.0, 0.0
        seconds = times[end][0][0] - times[start][0][0]
        return seconds, seconds, seconds

    def getHostIpuLatency(self) -> Latency:
        """How long the last call took to prepare its inputs."""
        return self._latency("input", "input_complete")

    def getComputeLatency(self) -> Latency:
        """How long the last call computed for."""
        return self._latency("input_complete", "output")

    def getIpuHostLatency(self) -> Latency:
        """How long the last call took to hand its results over."""
        return self._latency("output", "output_complete")

    def getLatency(self) -> Latency:
        """How long the last call took, from its first input to its last result."""
        return self._latency("input", "output_complete")
