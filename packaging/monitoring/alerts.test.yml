# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: iofair_group_promise_kept{instance="host",group="db",disk="sda",promise="latency"}
        values: 1x4 0x10
      - series: iofair_group_promise_kept{instance="host",group="web",disk="sda",promise="share"}
        values: 1x4 0 0 1x8
      - series: iofair_group_promise_kept{instance="host",group="logs",disk="sda",promise="share"}
        values: 0x14
      - series: iofair_group_share_gave_way{instance="host",group="logs",disk="sda",to="floor"}
        values: 1x14
      - series: iofair_group_share_gave_way{instance="host",group="logs",disk="sda",to="latency"}
        values: 0x14
      - series: iofair_volume_errors_total{instance="host",volume="db",group="db",disk="sda"}
        values: 7x8 8x6
    alert_rule_test:
      - { eval_time: 7m, alertname: IofairPromiseBroken }
      - { eval_time: 7m, alertname: IofairDiskErrors }
      - eval_time: 11m
        alertname: IofairPromiseBroken
        exp_alerts:
          - exp_labels: { severity: warning, instance: host, group: db, disk: sda, promise: latency }
            exp_annotations:
              summary: "Group db on sda: its latency promise is broken"
              description: "Run iofair stat on host. The disk may be promised more than it can do."
      - eval_time: 11m
        alertname: IofairDiskErrors
        exp_alerts:
          - exp_labels: { severity: critical, instance: host, volume: db, group: db, disk: sda }
            exp_annotations:
              summary: "Disk sda fails requests of volume db"
              description: "Read the logs of iofair and the kernel on host, and check for a full filesystem."
