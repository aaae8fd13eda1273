groups:
  - name: denoised
    rules:
      - alert: DenoisedDeviceDown
        expr: denoised_device_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} has taken no jobs for 10 minutes."

      - alert: DenoisedExecutorsCrashing
        expr: increase(denoised_executor_losses_total[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The executor on {{ $labels.device }} keeps dying. The log says why."

      - alert: DenoisedStorageFailing
        expr: denoised_bottleneck{cause="storage"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Storage is full, slow or away on {{ $labels.instance }}."

      - alert: DenoisedJobsFailing
        expr: >-
          sum(rate(denoised_jobs_finished_total{state="failed"}[10m]))
          / sum(rate(denoised_jobs_finished_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of jobs fail."

      - alert: DenoisedRefusingJobs
        expr: sum by (reason) (rate(denoised_refusals_total{reason=~"QUEUE_FULL|WOULD_MISS_DEADLINE"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Jobs have been refused with {{ $labels.reason }} for 15 minutes. Add devices."

      # Replicas that share a store each report the whole backlog, hence max.
      - alert: DenoisedBacklogLong
        expr: max(denoised_backlog_seconds) / sum(denoised_device_ready) > 300
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The queue would take {{ $value | humanizeDuration }} to clear."

      - alert: DenoisedNotLimitedByDevices
        expr: avg_over_time(denoised_bottleneck{cause=~"model_swapping|event_loop"}[15m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is limited by {{ $labels.cause }}. See `denoised top`."

      - alert: DenoisedWebhooksAbandoned
        expr: increase(denoised_webhook_tries_total{outcome="abandoned"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Webhooks were given up on. The log names their jobs."
