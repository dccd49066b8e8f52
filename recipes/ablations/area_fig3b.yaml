# AREA, figure 3b: the weights of the two bottleneck losses.
recipes:
  - ../area/cifar100_b0inc10
grid:
  method.regularizers.intervention.weight: [0.5, 0.8, 1.0, 1.3, 1.5]
  method.regularizers.compression.weight: [0.5, 0.8, 1.0, 1.3, 1.5]
seeds: [0, 1, 2]
options: {keep_checkpoints: last}
