"""An audit from Python that measures the effect of JPEG compression as a defence.

python examples/python_audit.py IMAGE_DIRECTORY
"""

import sys

from sea_eval import run_audit

target_settings = {"kind": "local", "model": "timm:resnet50.a1_in1k"}
report = run_audit(
    {
        "name": "jpeg",
        "data": {"images": sys.argv[1], "limit": 50},
        "targets": [
            target_settings | {"name": "plain"},
            target_settings | {"name": "behind JPEG", "defences": ["jpeg"]},
        ],
    }
)
for target in report.targets:
    result = report.result(target.name, "sea")
    print(f"{target.name}: {result.changed} of {result.scored} labels changed")
print(f"{report.folder}/report.html")
