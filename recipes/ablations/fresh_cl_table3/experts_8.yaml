_base_: experts_11.yaml
method:
  aggregator: {experts: 8, freeze_chance: 0.727}
