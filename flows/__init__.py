"""The audit as a Prefect flow, and `sea-eval serve`. The audit logic is in `pipeline`."""

import os

# Set before Prefect is imported, which starts its analytics. Its subprocesses inherit these.
NO_TELEMETRY_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}
os.environ.update(NO_TELEMETRY_ENVIRONMENT)
# The default timeout of 20 s is too short for the first start on a busy machine.
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "120")
