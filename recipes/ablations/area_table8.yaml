# AREA, table 8: the extractor and the prediction rule.
recipes:
  - area_table8/pca
  - area_table8/similarity_only
  - area_table8/single_task
  - area_table8/full
seeds: [0, 1, 2]
options: {keep_checkpoints: last}
