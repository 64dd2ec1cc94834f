# Each rule has a case that must fire, and a near one that must not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: servers
    interval: 1m
    input_series:
      - {series: 'up{job="any", instance="dead"}', values: 1x5 0x20}
      - {series: 'farstep_build_info{job="any", instance="dead"}', values: 1x5 stale}
      - {series: 'up{job="other", instance="not-farstep"}', values: 0x25}
      - {series: 'farstep_jobs{job="any", instance="dead"}', values: 1x5 stale}
      - {series: 'up{job="any", instance="deleted"}', values: 1x12 stale}
      - {series: 'farstep_jobs{job="any", instance="deleted"}', values: 2x12 stale}
      - {series: 'up{job="any", instance="drained"}', values: 1x12 stale}
      - {series: 'farstep_jobs{job="any", instance="drained"}', values: 2x9 0x2 stale}
      - {series: 'up{job="any", instance="steady"}', values: 1x25}
      - {series: 'farstep_jobs{job="any", instance="steady"}', values: 2x25}
      - {series: 'farstep_uptime_seconds{instance="reborn"}', values: 600+60x10 0+60x14}
      - {series: 'up{job="any", instance="replaced"}', values: 1x12 stale}
      - {series: 'farstep_jobs{job="any", instance="replaced"}', values: 1x12 stale}
      - {series: 'farstep_job_replicas{job="any", instance="replaced", job_id="1"}', values: 2x12 stale}
      - {series: 'farstep_job_replicas{job="any", instance="steady", job_id="1"}', values: 2x25}
      - {series: 'farstep_job_replicas{job="any", instance="deleted", job_id="1"}', values: 2x12 stale}
      - {series: 'farstep_job_replicas{job="any", instance="deleted", job_id="2"}', values: 2x12 stale}
      - {series: 'farstep_uptime_seconds{instance="upgraded"}', values: 600+60x10 0+60x14}
      - {series: 'farstep_draining{instance="upgraded"}', values: 0x8 1x1 0x14}
      - {series: 'up{instance="upgraded"}', values: 1x25}
      - {series: 'farstep_jobs{instance="upgraded"}', values: 1x9 0x1 1x13}
      - {series: 'farstep_uptime_seconds{instance="steady"}', values: 600+60x25}
      - {series: 'farstep_memory_budget_bytes{instance="crowded"}', values: 100000000000x25}
      - {series: 'farstep_memory_used_bytes{instance="crowded"}', values: 50000000000x25}
      - {series: 'farstep_memory_free_bytes{instance="crowded"}', values: 0x25}
      - {series: 'farstep_memory_budget_bytes{instance="full"}', values: 100000000000x25}
      - {series: 'farstep_memory_used_bytes{instance="full"}', values: 100000000000x25}
      - {series: 'farstep_memory_free_bytes{instance="full"}', values: 0x25}
      - {series: 'farstep_job_retries_total{instance="flaky"}', values: 0+2x25}
      - {series: 'farstep_job_retries_total{instance="steady"}', values: 0x10 3x14}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="FarstepServerDown", instance="dead"}', value: 1}
          - {labels: '{alertname="FarstepServerVanished", instance="deleted"}', value: 1}
          - {labels: '{alertname="FarstepServerRestarted", instance="reborn"}', value: 1}
          - {labels: '{alertname="FarstepHostShortOfMemory", instance="crowded"}', value: 1}
          - {labels: '{alertname="FarstepRetries", instance="flaky"}', value: 1}

  - name: steps
    interval: 1m
    input_series:
      - {series: 'farstep_job_step{job_name="hung"}', values: 0+1x20 20x70}
      - {series: 'farstep_job_ranks_attached{job_name="hung"}', values: 8x90}
      - {series: 'farstep_job_age_seconds{job_name="hung"}', values: 0+60x90}
      - {series: 'farstep_job_step{job_name="slow"}', values: 0x20 1x20 2x20 3x20 4x20}
      - {series: 'farstep_job_ranks_attached{job_name="slow"}', values: 8x90}
      - {series: 'farstep_job_age_seconds{job_name="slow"}', values: 0+60x90}
      - {series: 'farstep_job_step{job_name="left"}', values: 5x90}
      - {series: 'farstep_job_ranks_attached{job_name="left"}', values: 0x90}
      - {series: 'farstep_job_age_seconds{job_name="left"}', values: 0+60x90}
      - {series: 'farstep_job_steps_total{job_name="diverging"}', values: 0+10x90}
      - {series: 'farstep_job_skips_total{job_name="diverging"}', values: 0+3x90}
      - {series: 'farstep_job_steps_total{job_name="settling"}', values: 0x70 0+1x20}
      - {series: 'farstep_job_skips_total{job_name="settling"}', values: 0x70 12x20}
    promql_expr_test:
      - expr: count by (alertname, job_name) (ALERTS{alertstate="firing"})
        eval_time: 85m
        exp_samples:
          - {labels: '{alertname="FarstepJobStalled", job_name="hung"}', value: 1}
          - {labels: '{alertname="FarstepJobWithoutTrainers", job_name="left"}', value: 1}
          - {labels: '{alertname="FarstepStepsSkipped", job_name="diverging"}', value: 1}

  - name: replicas
    interval: 1m
    input_series:
      - {series: 'farstep_job_replicas{job_id="alone", instance="a"}', values: 2x25}
      - {series: 'farstep_job_servers{job_id="alone", instance="a"}', values: 1x25}
      - {series: 'farstep_job_servers_given_up_total{job_id="alone", instance="a"}', values: 1x25}
      - {series: 'farstep_job_unreplicated_bytes{job_id="alone", instance="a"}', values: 100x25}
      # It has no trainers, and its other server is dead.
      - {series: 'farstep_job_replicas{job_id="idle", instance="a"}', values: 2x25}
      - {series: 'farstep_job_servers{job_id="idle", instance="a"}', values: 2x25}
      - {series: 'farstep_job_servers_given_up_total{job_id="idle", instance="a"}', values: 0x25}
      - {series: 'farstep_job_unreplicated_bytes{job_id="idle", instance="a"}', values: 0x25}
      # Server b has an outdated share.
      - {series: 'farstep_job_replicas{job_id="rebuilt", instance="a"}', values: 2x25}
      - {series: 'farstep_job_servers{job_id="rebuilt", instance="a"}', values: 2x25}
      - {series: 'farstep_job_servers_given_up_total{job_id="rebuilt", instance="a"}', values: 2x25}
      - {series: 'farstep_job_unreplicated_bytes{job_id="rebuilt", instance="a"}', values: 100x5 0x19}
      - {series: 'farstep_job_replicas{job_id="rebuilt", instance="b"}', values: 2x25}
      - {series: 'farstep_job_servers{job_id="rebuilt", instance="b"}', values: 4x25}
      - {series: 'farstep_job_servers_given_up_total{job_id="rebuilt", instance="b"}', values: 1x25}
      - {series: 'farstep_job_unreplicated_bytes{job_id="rebuilt", instance="b"}', values: 100x25}
      - {series: 'farstep_job_replicas{job_id="rebuilt", instance="c"}', values: 2x25}
      - {series: 'farstep_job_servers{job_id="rebuilt", instance="c"}', values: 2x25}
      - {series: 'farstep_job_servers_given_up_total{job_id="rebuilt", instance="c"}', values: 2x25}
      - {series: 'farstep_job_unreplicated_bytes{job_id="rebuilt", instance="c"}', values: 100x5 0x19}
    promql_expr_test:
      - expr: count by (alertname, job_id) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="FarstepJobDegraded", job_id="alone"}', value: 1}
          - {labels: '{alertname="FarstepJobDegraded", job_id="idle"}', value: 1}

  - name: disks
    interval: 1m
    input_series:
      - {series: 'farstep_spill_errors_total{instance="sound"}', values: 0x30}
      - {series: 'farstep_spill_errors_total{instance="failing"}', values: 0x10 1x20}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="FarstepDiskErrors", instance="failing"}', value: 1}

  - name: checkpoints
    interval: 1m
    input_series:
      - {series: 'farstep_job_age_seconds{job_name="never"}', values: 20000+60x30}
      - {series: 'farstep_job_age_seconds{job_name="never", instance="joined"}', values: 0+60x30}
      - {series: 'farstep_job_steps_total{job_name="never"}', values: 1+1x30}
      - {series: 'farstep_job_age_seconds{job_name="recent"}', values: 20000+60x30}
      - {series: 'farstep_job_steps_total{job_name="recent"}', values: 1+1x30}
      - {series: 'farstep_job_checkpoint_age_seconds{job_name="recent"}', values: 0+60x30}
      - {series: 'farstep_job_failed_saves_total{job_name="recent"}', values: 2x30}
      - {series: 'farstep_job_steps_total{job_name="finished"}', values: 9x30}
      - {series: 'farstep_job_step{job_name="finished"}', values: 9x30}
      - {series: 'farstep_job_checkpoint_step{job_name="finished"}', values: 9x30}
      - {series: 'farstep_job_checkpoint_age_seconds{job_name="finished"}', values: 20000+60x30}
      - {series: 'farstep_job_steps_total{job_name="disk-full"}', values: 9+1x30}
      - {series: 'farstep_job_step{job_name="disk-full"}', values: 9+1x30}
      - {series: 'farstep_job_checkpoint_step{job_name="disk-full"}', values: 5x30}
      - {series: 'farstep_job_checkpoint_age_seconds{job_name="disk-full"}', values: 20000+60x30}
      - {series: 'farstep_job_failed_saves_total{job_name="disk-full"}', values: 0x10 1x20}
    promql_expr_test:
      - expr: count by (alertname, job_name) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="FarstepCheckpointOld", job_name="never"}', value: 1}
          - {labels: '{alertname="FarstepCheckpointOld", job_name="disk-full"}', value: 1}
          - {labels: '{alertname="FarstepSaveFailed", job_name="disk-full"}', value: 1}
