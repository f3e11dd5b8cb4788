import subprocess
import sys

from sea_eval.evaluators.local.defences import DEFENCES
from sea_eval.evaluators.registry import TARGET_KINDS, get_adapter_class

SDK_MODULES = {"aip", "dashscope", "zhipuai", "google.cloud.vision", "transformers", "onnxruntime"}


def list_imported_modules(kinds):
    """Return the modules that a new process has imported after resolving `kinds`."""
    program = (
        "import sys, sea_eval.evaluators.hosted\n"
        f"from {get_adapter_class.__module__} import {get_adapter_class.__name__} as resolve_kind\n"
        f"for kind in {sorted(kinds)}: resolve_kind(kind)\n"
        "print(*sys.modules)"
    )
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_resolving_kinds_imports_no_sdk():
    assert not (SDK_MODULES | {"torch"}) & list_imported_modules(set(TARGET_KINDS) - {"local"})


def test_resolving_local_kind_imports_no_sdk_or_http_library():
    unexpected = SDK_MODULES | {"httpx", "requests", "jmespath", "scipy"}
    assert not unexpected & list_imported_modules({"local"})


def test_list_prints_distinct_description_of_every_kind_and_defence(run_cli):
    classes = {kind: get_adapter_class(kind) for kind in TARGET_KINDS} | DEFENCES
    # Unlike `inspect.getdoc`, `__doc__` is None if only a base class has a docstring.
    descriptions = {name: entry_class.__doc__ for name, entry_class in classes.items()}
    assert all(descriptions.values())
    assert len(set(descriptions.values())) == len(classes)
    rows = [line.strip().split(maxsplit=1) for line in run_cli("list")[1].splitlines()]
    for name, description in descriptions.items():
        assert [name, description] in rows
