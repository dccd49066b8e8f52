_base_: experts_11.yaml
method:
  aggregator: {experts: 4, freeze_chance: 0.364}
