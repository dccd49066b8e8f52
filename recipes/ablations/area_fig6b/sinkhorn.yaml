_base_: ../../area/cifar100_b0inc10.py
