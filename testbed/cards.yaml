# n1 hands its cards over through CDI, and n2 through NVIDIA_VISIBLE_DEVICES.
nodes:
  - name: n1
    cards:
      - {model: Tesla T4, memory: 15360Mi, reserved: 448Mi, numa: 0}
      - {model: Tesla T4, memory: 15360Mi, reserved: 448Mi, numa: 1}
  - name: n2
    cards:
      - {model: NVIDIA L4, memory: 23034Mi, reserved: 469Mi}
      - {model: NVIDIA L40S, memory: 46068Mi, reserved: 609Mi}
