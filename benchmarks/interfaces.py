"""Times audits of tiny models through Python, the command line and the flow, at two sizes.

    python -m benchmarks.interfaces

There is one audit for each technique, strategy and target kind. Hosted kinds query emulators with
no latency or rate limit, so that only sea-eval's time is measured.
"""

import argparse
import os
import time
from contextlib import ExitStack
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory

from sea_eval import run_audit
from sea_eval.attackers.strategies import STRATEGIES
from sea_eval.attackers.techniques import TECHNIQUES
from sea_eval.flows.audit import audit_flow
from tests.evaluators.local.test_onnx_model import write_onnx_model
from tests.helpers.audits import (
    SURROGATES,
    build_attack_section,
    build_local_target,
    run_command,
    write_audit,
)
from tests.helpers.emulators import services

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMULATORS = (*services.SERVICES, services.OpenAiEmulator, services.HttpEmulator)


def run_command_line(audit):
    exit_code, output = run_command(
        "run", audit, cwd=audit.parent, env={"OMP_NUM_THREADS": THREAD_COUNT}
    )
    assert exit_code in (0, 4), output  # random weights give an inconclusive audit


THREAD_COUNT = os.environ.get("OMP_NUM_THREADS", str(os.cpu_count()))
INTERFACES = {
    "Python": run_audit,
    "command line": run_command_line,
    "flow": lambda audit: audit_flow(str(audit), return_state=True),
}


def create_tiny_vlm(directory):
    """Save SmolVLM with one small layer of random weights, and return its target section."""
    from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

    config, image_size = AutoConfig.from_pretrained(VLM), {"longest_edge": 64}
    small_layer = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    heads = {"num_attention_heads": 1}
    config.text_config.update(small_layer | heads | {"num_key_value_heads": 1, "head_dim": 32})
    config.vision_config.update(small_layer | heads | {"image_size": 64})
    AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    processor = AutoProcessor.from_pretrained(
        VLM, image_seq_len=1, size=image_size, max_image_size=image_size
    )
    processor.save_pretrained(directory)
    return {"name": "vlm", "kind": "local-vlm", "model": str(directory), "max_tokens": 2}


def build_cases(stack):
    """Return each case's overrides of the base audit: recipe `paper` against a local classifier."""
    directory = Path(stack.enter_context(TemporaryDirectory()))
    overrides_by_case = {"plain": {}, "recipe strong": {"attacks": [{"surrogates": SURROGATES}]}}
    for name in TECHNIQUES:
        steps = 1 if name == "fgsm" else 4
        overrides_by_case[f"technique {name}"] = {
            "attacks": [build_attack_section(techniques=[name], steps=steps)]
        }
    for name in STRATEGIES:
        overrides_by_case[f"strategy {name}"] = {"attacks": [build_attack_section(strategy=name)]}
    overrides_by_case["target onnx"] = {
        "targets": [build_local_target(model=write_onnx_model(directory / "colour.onnx"))]
    }
    overrides_by_case["target local-vlm"] = {"targets": [create_tiny_vlm(directory / "vlm")]}
    for emulator in EMULATORS:
        service = stack.enter_context(emulator())
        os.environ.update(service.environment)
        section = service.build_target_config(requests_per_second=10_000, max_queries=10**6)
        overrides_by_case[f"target {service.kind}"] = {"targets": [section]}
    return overrides_by_case


def time_audit(interface, count, overrides):
    with TemporaryDirectory() as directory:
        audit = write_audit(Path(directory), images=count, labels=True, **overrides)
        start_time = time.perf_counter()
        interface(audit)
        elapsed = time.perf_counter() - start_time
        assert any(Path(directory).glob("runs/*/*/report.json"))
        return elapsed


def main():
    from prefect.testing.utilities import prefect_test_harness

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=["*"], help='patterns, such as "target *"')
    parser.add_argument("--images", type=int, nargs="+", default=[10, 1_000])
    parser.add_argument("--through", nargs="+", default=list(INTERFACES), choices=INTERFACES)
    options = parser.parse_args()
    print(f"{'seconds for':24}" + "".join(f"{count:>8,}" for count in options.images))
    with ExitStack() as stack:
        stack.enter_context(prefect_test_harness(server_startup_timeout=180))
        for name, overrides in build_cases(stack).items():
            if any(fnmatch(name, pattern) for pattern in options.only):
                time_audit(INTERFACES["flow"], 3, overrides)  # warm-up
                for interface_name in options.through:
                    elapsed = [
                        time_audit(INTERFACES[interface_name], count, overrides)
                        for count in options.images
                    ]
                    cells = "".join(f"{seconds:8.1f}" for seconds in elapsed)
                    print(f"{name:24}{cells}  {interface_name}", flush=True)


if __name__ == "__main__":
    main()
