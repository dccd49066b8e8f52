_base_ = "area_table1.py"
dataset = dict(type="CIFAR100")
scenario = dict(increment=10)
