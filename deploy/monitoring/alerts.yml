# Prometheus alert rules. They depend on no name of a scrape job. Test: promtool test rules alerts_test.yml
groups:
  - name: farstep
    rules:
      - alert: FarstepServerDown
        expr: up == 0 and on (job, instance) last_over_time(farstep_build_info[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Replace it, and resume its jobs that have no replicas."

      # A pod that is deleted leaves discovery, so its `up` ends and never turns 0. A job with
      # replicas that other servers still report is left to FarstepJobDegraded.
      - alert: FarstepServerVanished
        expr: >
          last_over_time(farstep_jobs[15m]) > 0 unless on (job, instance) up
          unless on (job, instance) (
            count by (job, instance) (last_over_time(farstep_job_replicas[15m]) and on (job_id) farstep_job_replicas > 1)
            >= on (job, instance) last_over_time(farstep_jobs[15m]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has gone while it held jobs. Resume them from their checkpoints."

      - alert: FarstepServerRestarted
        expr: >
          resets(farstep_uptime_seconds[15m]) > 0
          unless max_over_time((farstep_draining == 1 and farstep_jobs == 0)[20m:15s])
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted empty. Resume its jobs that have no replicas."

      # A server that was given up on may not have heard of it, and then reports fewer of those than
      # the others. Without trainers nobody gives up on a dead server, so the second half counts.
      - alert: FarstepJobDegraded
        expr: >
          max by (job_name, job_id) (
            farstep_job_unreplicated_bytes > 0
            and farstep_job_servers_given_up_total
              == on (job_id) group_left () max by (job_id) (farstep_job_servers_given_up_total))
          or count by (job_name, job_id) (farstep_job_replicas > 1)
            < max by (job_name, job_id) (
              farstep_job_servers
              and farstep_job_servers_given_up_total
                == on (job_id) group_left () max by (job_id) (farstep_job_servers_given_up_total))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Some of {{ $labels.job_name }} has only one copy. farstep status says why."

      # Memory is admitted up front, so a full budget harms no running job, but a full machine does.
      - alert: FarstepHostShortOfMemory
        expr: >
          farstep_memory_free_bytes < 256 * 2^20
          and farstep_memory_budget_bytes - farstep_memory_used_bytes > 2^30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Other programs have taken the memory of {{ $labels.instance }}'s budget."

      - alert: FarstepJobStalled
        expr: >
          max by (job_name, job_id) (changes(farstep_job_step[30m])) == 0
          and max by (job_name, job_id) (farstep_job_ranks_attached) > 0
          and max by (job_name, job_id) (farstep_job_age_seconds) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} has trainers, but has taken no step for 30 minutes."

      - alert: FarstepJobWithoutTrainers
        expr: max by (job_name, job_id) (farstep_job_ranks_attached) == 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.job_name }} holds memory with no trainer. Resume it, or use farstep job rm."

      - alert: FarstepStepsSkipped
        expr: >
          max by (job_name, job_id) (increase(farstep_job_skips_total[15m]))
          > 0.1 * max by (job_name, job_id) (increase(farstep_job_steps_total[15m])) + 1
        # Longer than the window, so that a loss scale may settle at the start.
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} keeps skipping steps, whose gradients are not finite."

      - alert: FarstepRetries
        expr: sum by (instance) (increase(farstep_job_retries_total[15m])) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Trainers keep repeating messages to {{ $labels.instance }}. Check the network."

      - alert: FarstepDiskErrors
        expr: increase(farstep_spill_errors_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The spill disk of {{ $labels.instance }} has failed. Its log names the job."

      - alert: FarstepSaveFailed
        expr: max by (job_name, job_id) (increase(farstep_job_failed_saves_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A save of {{ $labels.job_name }} has failed. Rank 0's log says why."

      # A job with no checkpoint yet counts from its arrival, and one that is saved in full is safe.
      # A server that has joined since the last checkpoint does not know of it.
      - alert: FarstepCheckpointOld
        expr: >
          (min by (job_name, job_id) (farstep_job_checkpoint_age_seconds)
            or max by (job_name, job_id) (farstep_job_age_seconds)) > 4 * 3600
          and max by (job_name, job_id) (farstep_job_steps_total) > 0
          unless max by (job_name, job_id) (farstep_job_checkpoint_step) == max by (job_name, job_id) (farstep_job_step)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} has steps that no checkpoint of the last four hours holds."
