_base_ = "imagenetr_b0inc20.py"
scenario = dict(base=100)
