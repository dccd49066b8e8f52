_base_: ../../fresh_cl/mtil_order1.py
method:
  aggregator: {experts: 11, explore: 1.0, when_full: reuse}
