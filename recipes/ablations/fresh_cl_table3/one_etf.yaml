_base_: shared_gate.yaml
method:
  aggregator: {experts: 1, top_k: 1, freeze_chance: 0}
