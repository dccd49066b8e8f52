# AREA, figure 11a: five seeds, each with its own class order.
recipes:
  - ../area/cifar100_b0inc10
vary_order: true
seeds: [0, 1, 2, 3, 4]
options: {keep_checkpoints: last}
