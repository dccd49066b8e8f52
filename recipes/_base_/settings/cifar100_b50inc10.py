_base_ = "cifar100_b0inc10.py"
scenario = dict(base=50)
