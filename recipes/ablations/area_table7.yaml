# AREA, table 7: the number of attributes.
recipes:
  - area_table7/rank_2
  - area_table7/rank_4
  - area_table7/rank_8
  - area_table7/rank_16
seeds: [0, 1, 2]
options: {keep_checkpoints: last}
