# The CIFAR-100 cell of table I alone, as one task.
_base_ = "cifar100_b0inc10.py"
scenario = dict(increment=100)
