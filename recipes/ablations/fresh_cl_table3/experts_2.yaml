_base_: experts_11.yaml
method:
  aggregator: {experts: 2, freeze_chance: 0.182}
