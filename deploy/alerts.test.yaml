# For `promtool test rules`. Each alert fires for the job `ill` once its time has come, and not for the job `well`.
rule_files: [alerts.yaml]
tests:
  - name: OperatorIsDown
    interval: 1m
    input_series:
      - {series: 'reconcilia_missing_permissions{job="ill"}', values: 0x10 stale}
      - {series: 'reconcilia_missing_permissions{job="well"}', values: 0x180}
    promql_expr_test:
      - {expr: &firing 'group by (alertname, job) (ALERTS{alertstate="firing"})', eval_time: 14m}
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="OperatorIsDown", job="ill"}', value: 1}]}
  - name: OperatorHasNoLeader
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{job="ill", name="op", pod="a"}', values: 0x180}
      - {series: 'leader_election_master_status{job="well", name="op", pod="a"}', values: 1x180}
      - {series: 'leader_election_master_status{job="ill", name="op", pod="b"}', values: 0x180}
      - {series: 'leader_election_master_status{job="well", name="op", pod="b"}', values: 0x180}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="OperatorHasNoLeader", job="ill"}', value: 1}]}
  - name: OperatorFinalizerStuck
    interval: 1m
    input_series:
      - {series: 'reconcilia_oldest_teardown_seconds{job="ill", controller="mirror"}', values: 0+60x180}
      - {series: 'reconcilia_oldest_teardown_seconds{job="well", controller="mirror"}', values: 0+5x180}
    promql_expr_test:
      - {expr: *firing, eval_time: 29m}
      - {expr: *firing, eval_time: 32m, exp_samples: [{labels: '{alertname="OperatorFinalizerStuck", job="ill"}', value: 1}]}
  - name: OperatorHoldsUpNamespace
    interval: 1m
    input_series:
      - {series: 'reconcilia_waiting_namespaces{job="ill"}', values: 1x180}
      - {series: 'reconcilia_waiting_namespaces{job="well"}', values: 1x20 0x160}
    promql_expr_test:
      - {expr: *firing, eval_time: 29m}
      - {expr: *firing, eval_time: 31m, exp_samples: [{labels: '{alertname="OperatorHoldsUpNamespace", job="ill"}', value: 1}]}
  - name: OperatorSawRestore
    interval: 1m
    input_series:
      - {series: 'reconcilia_restores_total{job="ill"}', values: 0x10 1x170}
      - {series: 'reconcilia_restores_total{job="well"}', values: 1x180}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m}
      - {expr: *firing, eval_time: 13m, exp_samples: [{labels: '{alertname="OperatorSawRestore", job="ill"}', value: 1}]}
  - name: OperatorLacksPermission
    interval: 1m
    input_series:
      - {series: 'reconcilia_missing_permissions{job="ill"}', values: 1x180}
      - {series: 'reconcilia_missing_permissions{job="well"}', values: 1x2 0x178}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="OperatorLacksPermission", job="ill"}', value: 1}]}
  - name: OperatorWatchFails
    interval: 1m
    input_series:
      - {series: 'reconcilia_failing_watches{job="ill", kind="Secret"}', values: 1x180}
      - {series: 'reconcilia_failing_watches{job="well", kind="Secret"}', values: 1x2 0x178}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="OperatorWatchFails", job="ill"}', value: 1}]}
  - name: OperatorPrimariesInTrouble
    interval: 1m
    input_series:
      - {series: 'reconcilia_troubled_primaries{job="ill", controller="mirror", cause="contested"}', values: 2x180}
      - {series: 'reconcilia_troubled_primaries{job="well", controller="mirror", cause="contested"}', values: 2x10 0x170}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m}
      - {expr: *firing, eval_time: 16m, exp_samples: [{labels: '{alertname="OperatorPrimariesInTrouble", job="ill"}', value: 1}]}
  - name: OperatorWebhooksMisconfigured
    interval: 1m
    input_series:
      - {series: 'reconcilia_webhook_problems{job="ill", name="op"}', values: 1x180}
      - {series: 'reconcilia_webhook_problems{job="well", name="op"}', values: 0x180}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="OperatorWebhooksMisconfigured", job="ill"}', value: 1}]}
  - name: OperatorWebhookFails
    interval: 1m
    input_series:
      - {series: 'controller_runtime_webhook_requests_total{job="ill", webhook="a", code="500"}', values: 0+1x180}
      - {series: 'controller_runtime_webhook_requests_total{job="well", webhook="a", code="500"}', values: 3x180}
      - {series: 'controller_runtime_webhook_requests_total{job="ill", webhook="a", code="422"}', values: 0x180}
      - {series: 'controller_runtime_webhook_requests_total{job="well", webhook="a", code="422"}', values: 0+9x180}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m}
      - {expr: *firing, eval_time: 18m, exp_samples: [{labels: '{alertname="OperatorWebhookFails", job="ill"}', value: 1}]}
  - name: OperatorMigrationStuck
    interval: 1m
    input_series:
      - {series: 'reconcilia_unmigrated_objects{job="ill", kind="Pool"}', values: 4x180}
      - {series: 'reconcilia_unmigrated_objects{job="well", kind="Pool"}', values: 900x20 0x160}
    promql_expr_test:
      - {expr: *firing, eval_time: 59m}
      - {expr: *firing, eval_time: 61m, exp_samples: [{labels: '{alertname="OperatorMigrationStuck", job="ill"}', value: 1}]}
  - name: OperatorBucketsUnheld
    interval: 1m
    input_series:
      - {series: 'reconcilia_held_buckets{job="ill", name="op", pod="a"}', values: 32x180}
      - {series: 'reconcilia_held_buckets{job="well", name="op", pod="a"}', values: 32x180}
      - {series: 'reconcilia_held_buckets{job="ill", name="op", pod="b"}', values: 31x180}
      - {series: 'reconcilia_held_buckets{job="well", name="op", pod="b"}', values: 32x180}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="OperatorBucketsUnheld", job="ill"}', value: 1}]}
  - name: OperatorBucketsUnheld
    interval: 1m
    input_series:
      - {series: 'reconcilia_unheld_buckets{job="ill", name="op"}', values: 2x180}
      - {series: 'reconcilia_unheld_buckets{job="well", name="op"}', values: 2x1 0x179}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m}
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="OperatorBucketsUnheld", job="ill"}', value: 1}]}
  - name: OperatorRequestsSlow
    interval: 1m
    input_series:
      - {series: 'reconcilia_slow_jobs{job="ill", controller="mirror"}', values: 1x180}
      - {series: 'reconcilia_slow_jobs{job="well", controller="mirror"}', values: 1x10 0x170}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m}
      - {expr: *firing, eval_time: 16m, exp_samples: [{labels: '{alertname="OperatorRequestsSlow", job="ill"}', value: 1}]}
  - name: OperatorRetriesOverBudget
    interval: 1m
    input_series:
      - {series: 'reconcilia_deferred_retries_total{job="ill"}', values: 0+5x180}
      - {series: 'reconcilia_deferred_retries_total{job="well"}', values: 7x180}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m}
      - {expr: *firing, eval_time: 18m, exp_samples: [{labels: '{alertname="OperatorRetriesOverBudget", job="ill"}', value: 1}]}
