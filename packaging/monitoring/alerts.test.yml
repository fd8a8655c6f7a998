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
      - series: iofair_group_stalled_seconds_total{instance="host",group="all/cart",name="cart",disk="sda"}
        values: 0+50x14
      - series: iofair_group_stalled_seconds_total{instance="host",group="all/cart",name="cart",disk="sdb"}
        values: 0+50x14
      - series: iofair_group_stalled_seconds_total{instance="host",group="all/capped",name="capped",disk="sda"}
        values: 0+50x14
      - series: iofair_group_throttled_seconds_total{instance="host",group="all/capped",name="capped",disk="sda"}
        values: 0+50x14
      - series: iofair_group_stalled_seconds_total{instance="host",group="all",disk="sda"}
        values: 0+55x14
    alert_rule_test:
      - { eval_time: 7m, alertname: IofairStalled }
      - eval_time: 14m
        alertname: IofairStalled
        exp_alerts:
          - exp_labels: { severity: info, instance: host, group: all/cart, name: cart }
            exp_annotations:
              summary: "cart waits for I/O most of the time"
              description: "Run iofair stat on host to see who uses the disk, and what holds it back."
      - { eval_time: 7m, alertname: IofairPromiseBroken }
      - { eval_time: 7m, alertname: IofairDiskErrors }
      - eval_time: 11m
        alertname: IofairPromiseBroken
        exp_alerts:
          - exp_labels: { severity: warning, instance: host, group: db, disk: sda, promise: latency }
            exp_annotations:
              summary: "db on sda: its latency promise is broken"
              description: "Run iofair stat on host. The disk may be promised more than it can do."
      - eval_time: 11m
        alertname: IofairDiskErrors
        exp_alerts:
          - exp_labels: { severity: critical, instance: host, volume: db, group: db, disk: sda }
            exp_annotations:
              summary: "Disk sda fails requests of volume db"
              description: "Read the logs of iofair and the kernel on host, and check for a full filesystem."
