# Prometheus rules for an operator. docs/on-call.md says what to do about each, and alerts.test.yaml tests them.
# Every selector ends in an empty term, where `chart` puts the job of its installation.
groups:
  - name: reconcilia
    rules:
      - alert: OperatorIsDown
        expr: group by (job) (max_over_time(reconcilia_missing_permissions{}[1d])) unless group by (job) (reconcilia_missing_permissions{})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} answers, although one did within the last day.
      - alert: OperatorHasNoLeader
        expr: sum by (job, name) (leader_election_master_status{}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.name }} leads, so nothing is reconciled or finalised.
      - alert: OperatorFinalizerStuck
        expr: max by (job, controller) (reconcilia_oldest_teardown_seconds{}) > 1800
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.controller }} has waited for its teardown for over 30 minutes.
      - alert: OperatorHoldsUpNamespace
        expr: max by (job) (reconcilia_waiting_namespaces{}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A deleted namespace waits for the teardown of its primaries.
      - alert: OperatorSawRestore
        expr: sum by (job) (increase(reconcilia_restores_total{}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: The cluster has gone back in time. Check what the operator keeps outside it.
      - alert: OperatorLacksPermission
        expr: max by (job) (reconcilia_missing_permissions{}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The operator is denied a request. Its /readyz names the verb and the resource.
      - alert: OperatorWatchFails
        expr: max by (job, kind) (reconcilia_failing_watches{}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The operator cannot watch {{ $labels.kind }}, and the primaries that need it wait.
      - alert: OperatorPrimariesInTrouble
        expr: max by (job, controller, cause) (reconcilia_troubled_primaries{}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of kind {{ $labels.controller }} are not ready: {{ $labels.cause }}."
      - alert: OperatorWebhooksMisconfigured
        expr: max by (job) (reconcilia_webhook_problems{}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The operator cannot keep its webhooks trusted. Its log says why.
      - alert: OperatorWebhookFails
        expr: sum by (job, webhook) (rate(controller_runtime_webhook_requests_total{code=~"5..",}[5m])) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The webhook {{ $labels.webhook }} fails, which refuses requests.
      - alert: OperatorMigrationStuck
        expr: max by (job, kind) (min_over_time(reconcilia_unmigrated_objects{}[1h])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Objects of kind {{ $labels.kind }} are still stored at an earlier version.
      - alert: OperatorBucketsUnheld
        expr: max by (job, name) (reconcilia_unheld_buckets{}) > 0 or sum by (job, name) (reconcilia_held_buckets{}) < 64
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica works on some of the primaries. The command `shards` says which.
      - alert: OperatorRequestsSlow
        expr: max by (job, controller) (reconcilia_slow_jobs{}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests for a {{ $labels.controller }} take over a second, as behind a slow webhook.
      - alert: OperatorRetriesOverBudget
        expr: sum by (job) (rate(reconcilia_deferred_retries_total{}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: So much is failing that retries are being put off.
