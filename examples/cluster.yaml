nodes:
  - name: a
    cpu: 64
    memory: 512Gi
    cards:
      - {model: NVIDIA L40S, memory: 46068Mi, reserved: 609Mi, numa: 0, count: 2}
  - name: b
    cards:
      - {model: Tesla T4, memory: 15360Mi, reserved: 448Mi}
