_base_: ../../zero_shot/cifar100_b0inc10.py
