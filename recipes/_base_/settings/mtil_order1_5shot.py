_base_ = "mtil_order1.py"
dataset = dict(shots=5)
