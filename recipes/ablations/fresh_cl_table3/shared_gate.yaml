_base_: experts_2.yaml
method:
  aggregator: {gate: shared}
