_base_ = "mtil_order1.py"
dataset = dict(shots=16, domains=dict(cifar100=None))
scenario = dict(type="XTAIL")
