# Prometheus alert rules for iofair. Name this file under `rule_files`.
groups:
  - name: iofair
    rules:
      - alert: IofairPromiseBroken
        # An average, so that a promise that is broken most of the time cannot hide by flapping.
        # A share that gives way to a floor or a latency target does what the policy asks.
        expr: >
          avg_over_time(iofair_group_promise_kept[2m]) < 0.5
          unless on (instance, group, disk, promise)
          label_replace(max_over_time(iofair_group_share_gave_way[2m]) > 0, "promise", "share", "", "")
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "{{ or $labels.name $labels.group }} on {{ $labels.disk }}: its {{ $labels.promise }} promise is broken"
          description: "Run iofair stat on {{ $labels.instance }}. The disk may be promised more than it can do."

      - alert: IofairStalled
        # Only for information, as a backup waits this much on any disk. Waiting for a cap is what the policy asks.
        expr: >
          max without (disk) (rate(iofair_group_stalled_seconds_total{name!=""}[5m])) > 0.5
          unless max without (disk) (rate(iofair_group_throttled_seconds_total[5m])) > 0.25
        for: 10m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.name }} waits for I/O most of the time"
          description: "Run iofair stat on {{ $labels.instance }} to see who uses the disk, and what holds it back."

      - alert: IofairDiskHung
        expr: iofair_disk_hung == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Disk {{ $labels.disk }} does not answer"
          description: "Its volumes' requests wait. Read the kernel's log on {{ $labels.instance }}."

      - alert: IofairDiskErrors
        expr: increase(iofair_volume_errors_total[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "Disk {{ $labels.disk }} fails requests of volume {{ $labels.volume }}"
          description: "Read the logs of iofair and the kernel on {{ $labels.instance }}, and check for a full filesystem."

      - alert: IofairWriteOutFailed
        expr: iofair_volume_failed_bytes > 0
        labels:
          severity: critical
        annotations:
          summary: "Disk {{ $labels.disk }} refuses cached writes of volume {{ $labels.volume }}"
          description: "They are only in memory, and the volume's flushes fail. Free space or mend the disk; do not reboot."

      - alert: IofairVolumeFailed
        expr: iofair_volume_failed == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Volume {{ $labels.volume }} has failed"
          # As a label, a reason that changes would start the alert anew.
          description: >-
            {{ range printf "iofair_volume_failure_info{instance=%q,volume=%q}" $labels.instance $labels.volume | query -}}
            {{ .Labels.reason }}. {{ end }}Run iofair stat on {{ $labels.instance }}.

      - alert: IofairImageDeleted
        expr: iofair_volume_deleted == 1
        labels:
          severity: critical
        annotations:
          summary: "The image of volume {{ $labels.volume }} has been deleted"
          description: "Copy the data out, as with nbdcopy, before iofair stops on {{ $labels.instance }}."
