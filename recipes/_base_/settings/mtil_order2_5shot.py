_base_ = "mtil_order2.py"
dataset = dict(shots=5)
