# For a work pool, on your own server or on Prefect Cloud, instead of `sea-eval serve`:
#
#   prefect work-pool create audits --type process
#   prefect deploy --all
#   DO_NOT_TRACK=1 prefect worker start --pool audits
#
# The worker's machine needs sea-eval, the audit file, its images and its secrets.
name: sea-eval
pull: []
deployments:
  - name: sea-api-eval
    entrypoint: sea_eval.flows.audit.audit_flow
    parameters:
      audit: /srv/audits/audit.toml  # absolute: a worker starts each run in a temporary directory
    concurrency_limit: 1
    schedules:  # the audit file's [schedule] is ignored
      - cron: "0 3 * * *"
        timezone: Europe/Berlin
        slug: nightly
    work_pool:
      name: audits
