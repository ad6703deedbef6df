# The cards of the nodes in layouts.py.
nodes:
  - name: n1
    cards:
      - {model: Tesla T4, memory: 15360Mi, reserved: 448Mi, numa: 0}
      - {model: Tesla T4, memory: 15360Mi, reserved: 448Mi, numa: 1}
  - name: n2
    cards:
      - {model: NVIDIA L4, memory: 23034Mi, reserved: 469Mi}
      - {model: NVIDIA L40S, memory: 46068Mi, reserved: 609Mi}
  - name: n3
    cards:
      - {model: Tesla T4, memory: 15360Mi, reserved: 448Mi, numa: 0}
      - {model: Tesla T4, memory: 15360Mi, reserved: 448Mi, numa: 1}
      - {model: NVIDIA A100-SXM4-40GB, memory: 40960Mi, reserved: 620Mi, numa: 0, mig: dynamic}
      - model: NVIDIA A100-SXM4-80GB
        memory: 81920Mi
        reserved: 768Mi
        numa: 1
        mig: [3g.40gb, 1g.10gb, 1g.10gb]
