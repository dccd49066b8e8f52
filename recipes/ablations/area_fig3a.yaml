# AREA, figure 3a: each component in turn.
recipes:
  - area_fig3a/baseline
  - area_fig3a/attributes
  - area_fig3a/vib_loss
  - area_fig3a/routing
seeds: [0, 1, 2]
options: {keep_checkpoints: last}
