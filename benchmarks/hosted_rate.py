"""Measures each hosted target's request rate against its limit, alone and with the others.

    python -m benchmarks.hosted_rate

Complete audits of tiny models run against the emulators, which respond after 300 ms. Rates come
from the emulators' logs. The emulators run in a separate process, as a real service would.
"""

import multiprocessing
import os
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from sea_eval import run_audit
from tests.helpers.audits import write_audit
from tests.helpers.emulators.services import SERVICES

LATENCY_SECONDS = 0.3
IMAGE_COUNT = 120
# A request to Google carries 16 images.
REQUESTS_PER_SECOND = {"google": 2, "baidu": 20, "qwen": 25, "chatglm": 30}


def serve_emulators(kinds, pipe):
    with ExitStack() as stack:
        services = [
            stack.enter_context(
                service(latency=LATENCY_SECONDS, rate=REQUESTS_PER_SECOND[service.kind])
            )
            for service in SERVICES
            if service.kind in kinds
        ]
        pipe.send([(service.build_target_config(), service.environment) for service in services])
        pipe.recv()
        pipe.send({service.kind: summarize_log(service) for service in services})


def summarize_log(service):
    request_times = sorted(entry.time for entry in service.log)
    throttled = sum(entry.fault == "throttle" for entry in service.log)
    return (
        (len(request_times) - 1) / (request_times[-1] - request_times[0]),
        service.peak_rate,
        throttled,
    )


def measure_audit(kinds, image_count=IMAGE_COUNT):
    """Return the duration, and each target's sustained rate, peak rate and throttled requests."""
    parent_pipe, child_pipe = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(
        target=serve_emulators, args=(kinds, child_pipe)
    ).start()
    sections, environments = zip(*parent_pipe.recv(), strict=True)
    for environment in environments:
        os.environ.update(environment)
    with TemporaryDirectory() as directory:
        audit_file = write_audit(Path(directory), images=image_count, targets=list(sections))
        start_time = time.perf_counter()
        report = run_audit(audit_file)
        seconds = time.perf_counter() - start_time
    assert all(result.scored == image_count for result in report.results)
    parent_pipe.send("done")
    return seconds, parent_pipe.recv()


def main():
    measure_audit(list(REQUESTS_PER_SECOND), image_count=3)  # imports the SDKs and loads the models
    runs = {kind: measure_audit([kind]) for kind in REQUESTS_PER_SECOND}
    slowest_seconds = max(seconds for seconds, _ in runs.values())
    runs["all four"] = measure_audit(list(REQUESTS_PER_SECOND))
    print("audit     seconds  target   allowed/s  sustained  peak per second  throttled")
    for name, (seconds, targets) in runs.items():
        for kind, (rate, peak, throttled) in targets.items():
            allowed = REQUESTS_PER_SECOND[kind]
            print(
                f"{name:9} {seconds:7.1f}  {kind:8} {allowed:9} {rate / allowed:10.1%}"
                f" {peak:16} {throttled:10}"
            )
    print(f"All four take {runs['all four'][0] / slowest_seconds:.2f}× the slowest alone.")


if __name__ == "__main__":
    main()
