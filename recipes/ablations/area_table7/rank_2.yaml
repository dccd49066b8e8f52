_base_: ../../area/cifar100_b0inc10.py
method:
  extractor: {rank: 2}
