# Example Prometheus alert rules for tierfs --metrics. Adjust the job name and the thresholds.
groups:
  - name: tierfs
    rules:
      - alert: TierfsDown
        expr: up{job="tierfs"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "tierfs on {{ $labels.instance }} does not answer"
          description: Run the same tierfs command again; it recovers the files.

      # An upgrade or a resize counts as one restart.
      - alert: TierfsServerRestarting
        expr: increase(tierfs_server_restarts_total[15m]) > 3
        labels:
          severity: warning
        annotations:
          summary: "The server of {{ $labels.instance }} keeps being replaced"
          description: The log says why. If it is killed for memory, run tierctl doctor MOUNTPOINT.

      - alert: TierfsRemoteFailing
        expr: tierfs_remote_failing == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The bucket of {{ $labels.instance }} is failing"
          description: Local work goes on and uploads wait. tierctl doctor MOUNTPOINT says why.

      - alert: TierfsClusterOutOfReach
        expr: tierfs_cluster_shards_down > 0 or tierfs_cluster_shards > 0 and tierfs_cluster_joined == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot reach all of its cluster"
          description: Blocks come through the bucket meanwhile. tierctl doctor MOUNTPOINT says why.

      - alert: TierfsPeersFailing
        expr: tierfs_peers_failing > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot read from {{ $value }} of its peers"
          description: tierctl peers MOUNTPOINT names them, with the cause.

      - alert: TierfsUploadsBehind
        expr: tierfs_backlog_age_seconds > 900
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A change on {{ $labels.instance }} has waited {{ $value | humanizeDuration }}"
          description: It would be lost with the machine. tierctl sync --timeout 10 names the files.

      - alert: TierfsDiskNearlyFull
        expr: (tierfs_disk_used_bytes - tierfs_disk_droppable_bytes) / tierfs_disk_limit_bytes > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The disk tier of {{ $labels.instance }} is full of files that cannot be dropped"
          description: Raise --disk-size, or give KV directories class=cache.

      - alert: TierfsDriveFailed
        expr: tierfs_drive_failed == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The drive {{ $labels.dir }} of {{ $labels.instance }} has failed"
          description: Files that only it has give EIO until it returns. tierctl status says why.

      - alert: TierfsDriveSlow
        expr: tierfs_drive_silent_seconds > 0 and tierfs_drive_failed == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The drive {{ $labels.dir }} of {{ $labels.instance }} holds requests for seconds"
          description: Look at its health, and at what else uses it.

      - alert: TierfsCatalogOffline
        expr: tierfs_catalog_offline == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The catalog of {{ $labels.instance }} takes no changes"
          description: Only cache directories can be changed, and nothing is uploaded. Mend the drive of --disk-dir.

      - alert: TierfsRequestsFailing
        expr: sum without (op) (increase(tierfs_request_failures_total[5m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "Programs on {{ $labels.instance }} are getting EIO, ENOSPC or ENOMEM"
          description: tierctl status shows the last error.

      - alert: TierfsDamage
        expr: increase(tierfs_checksum_failures_total[1h]) + increase(tierfs_disk_errors_total[1h]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} met bad copies or disk errors"
          description: Run tierctl check --repair, and look at the disk's health.

      - alert: TierfsSlowOpens
        expr: histogram_quantile(0.99, rate(tierfs_request_duration_seconds_bucket{op=~"open|lib_get"}[5m])) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "1% of opens on {{ $labels.instance }} take over a second"
          description: Files are coming from a slow remote. Warm them, or enlarge the local tiers.
