# Two simulated cards on every node. The runtime must have CDI on, as containerd 2 does.
agent:
  cdi: {dirs: [/var/run/cdi]}
  simulated:
    cards:
      - {model: NVIDIA L40S, memory: 46068Mi, reserved: 609Mi, count: 2}
