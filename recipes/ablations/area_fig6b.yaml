# AREA, figure 6b: routing by transport against routing by cosine.
recipes:
  - area_fig6b/sinkhorn
  - area_fig6b/cosine
  - area_fig6b/printed
  - area_fig6b/oracle
seeds: [0, 1, 2]
options: {keep_checkpoints: last}
