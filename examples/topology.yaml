# Two NVLink pairs on two NUMA nodes, and a node with a dynamic and a fixed MIG card.
nodes:
  - name: pairs
    cards:
      - {model: NVIDIA A40, memory: 46068Mi, reserved: 609Mi, numa: 0, count: 2}
      - {model: NVIDIA A40, memory: 46068Mi, reserved: 609Mi, numa: 1, count: 2}
    links:
      - X   NV4 SYS SYS
      - NV4 X   SYS SYS
      - SYS SYS X   NV4
      - SYS SYS NV4 X
  - name: sliced
    cards:
      - {model: NVIDIA A100-SXM4-40GB, memory: 40960Mi, mig: dynamic}
      - {model: NVIDIA A100-SXM4-40GB, memory: 40960Mi, mig: [3g.20gb, 1g.5gb]}
